//! Downloading a hub's files into the cache.
//!
//! A file gets its name only when its size and hash are right. An interrupted download is never
//! taken for a file, and the next one resumes it.

mod backoff;
mod store;

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use shardlock_core::Bytes;
use shardlock_model::Header;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use self::backoff::Backoff;
use self::store::{CHUNK_BYTES, Partial};
use super::files::{absent_weights, read_header};
use super::hub::{Repository, is_commit, is_plain_name};
use super::{Progress, SourceError};

const REDIRECTS_MAX: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A mirror may fetch a file from upstream before it answers.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);
/// A transfer is cut after this long and resumed, which is how a stalled one is noticed.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(120);
/// A wait this long would look like a hang, so it is announced.
const NOTICEABLE_WAIT: Duration = Duration::from_secs(4);

/// What the hub says about a file.
struct Listing {
    commit: String,
    etag: String,
    size: u64,
}

/// The requests for one file.
struct Remote<'a> {
    repository: &'a Repository,
    file: &'a str,
    url: String,
    agent: Agent,
}

impl Repository {
    /// The cached path of `file`, downloaded if need be; `None` if the model has no such file.
    pub(super) fn fetch(
        &self,
        file: &str,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Option<PathBuf>, SourceError> {
        if let Some(path) = self.cached(file) {
            return Ok(Some(path));
        }
        let remote = self.remote(file)?;
        let Some(listing) = remote.listing()? else { return Ok(None) };
        let locks = self.hub.cache.join(".locks").join(self.folder_name());
        let _lock = store::lock(&locks.join(format!("{}.lock", listing.etag)));
        let blob = self.folder().join("blobs").join(&listing.etag);
        let link = self.folder().join("snapshots").join(&listing.commit).join(file);
        if !link.exists() {
            let stored = remote.store(&listing, &blob, &link, progress);
            // Another process may have finished first, and removed our unfinished file.
            if !store::has_size(&link, listing.size) {
                stored?;
            }
            store::remove_unfinished(&blob, &listing.etag);
        }
        if self.commit().is_none() {
            let path = self.folder().join("refs").join(&self.revision);
            store::replace(&path, &blob.with_file_name("ref"), &listing.commit)
                .map_err(SourceError::io("write", &path))?;
        }
        Ok(Some(link))
    }

    /// The headers of weight files, read from the hub without the rest where they are not cached.
    pub(super) fn headers(&self, files: &[String]) -> Result<Vec<Header>, SourceError> {
        let read = |file: &String| {
            if let Some(path) = self.cached(file) {
                return read_header(&path);
            }
            let remote = self.remote(file)?;
            let absent = || absent_weights(Path::new(&self.id), file);
            let size = remote.listing()?.ok_or_else(absent)?.size;
            let body = remote.get(0)?.into_body().into_reader();
            Ok(Header::read(Path::new(&remote.url), body, size)?)
        };
        files.iter().map(read).collect()
    }

    fn remote<'a>(&'a self, file: &'a str) -> Result<Remote<'a>, SourceError> {
        if !is_plain_name(file) {
            return Err(SourceError::MissingFile { path: Path::new(&self.id).join(file) });
        }
        if self.hub.offline {
            let id = self.id.clone();
            let cache = self.hub.cache.clone();
            let similar = self.similar();
            return Err(SourceError::Offline { id, file: file.to_owned(), cache, similar });
        }
        let revision = self.commit().unwrap_or_else(|| self.revision.replace('/', "%2F"));
        let endpoint = self.hub.endpoint.trim_end_matches('/');
        let url = format!("{endpoint}/{}/resolve/{revision}/{file}", self.id);
        #[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider.into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("shardlock/", env!("CARGO_PKG_VERSION")))
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(RESPONSE_TIMEOUT))
            .timeout_recv_body(Some(TRANSFER_TIMEOUT));
        Ok(Remote { repository: self, file, url, agent: config.build().into() })
    }
}

impl Remote<'_> {
    fn failed(&self, cause: impl ToString) -> SourceError {
        let url = self.url.clone();
        let similar = self.repository.similar();
        SourceError::Download { url, cause: cause.to_string(), similar }
    }

    fn listing(&self) -> Result<Option<Listing>, SourceError> {
        let responses = self.request(&Method::HEAD, 0)?;
        if responses.last().is_some_and(|last| last.status() == 404) {
            return Ok(None);
        }
        // The hub describes a large file in its redirect, and a small one in the final answer.
        let first = |name| responses.iter().find_map(|response| header(response, name));
        let last = |name| responses.last().and_then(|response| header(response, name));
        let etag = first("x-linked-etag").or_else(|| last("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size = first("x-linked-size").or_else(|| last("content-length"));
        match (first("x-repo-commit"), etag, size.and_then(|size| size.parse().ok())) {
            (Some(commit), Some(etag), Some(size)) if is_commit(commit) && is_plain_name(etag) => {
                Ok(Some(Listing { commit: commit.to_owned(), etag: etag.to_owned(), size }))
            }
            _ => Err(self.failed("the answer lacks a hub's commit, ETag or size")),
        }
    }

    fn get(&self, from: u64) -> Result<Response<Body>, SourceError> {
        let last = self.request(&Method::GET, from)?.pop();
        last.filter(|last| last.status().is_success()).ok_or_else(|| self.failed("it has vanished"))
    }

    /// Every response on the way to a success or a 404, asking again while a server is busy.
    /// Each try starts at the hub, since the address that it redirects to may expire.
    fn request(&self, method: &Method, from: u64) -> Result<Vec<Response<Body>>, SourceError> {
        let mut backoff = Backoff::default();
        loop {
            let mut responses = self.follow(method, from)?;
            let is_refusal =
                |it: &mut Response<Body>| !it.status().is_success() && it.status() != 404;
            let Some(refusal) = responses.pop_if(is_refusal) else { return Ok(responses) };
            let status = refusal.status();
            let wait = backoff.next(status, refusal.headers()).map_err(|why| self.failed(why))?;
            if wait >= NOTICEABLE_WAIT {
                let url = &self.url;
                let seconds = wait.as_secs();
                let _ = writeln!(io::stderr(), "{url}: {status}; asking again in {seconds} s");
            }
            thread::sleep(wait);
        }
    }

    /// Every response up to one that is no redirect. Redirects are followed here, not by the
    /// client, so that the token goes to the endpoint's scheme, host and port and nowhere else.
    fn follow(&self, method: &Method, from: u64) -> Result<Vec<Response<Body>>, SourceError> {
        let start: Uri = self.url.parse().map_err(|error| self.failed(error))?;
        let mut uri = start.clone();
        let mut responses = Vec::new();
        for _ in 0..=REDIRECTS_MAX {
            let at_home = uri.scheme() == start.scheme() && uri.authority() == start.authority();
            let mut request = Request::builder().method(method).uri(&uri);
            request = request.header("accept-encoding", "identity");
            if let (true, Some(token)) = (at_home, &self.repository.hub.token) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if from > 0 {
                request = request.header("range", format!("bytes={from}-"));
            }
            let request = request.body(()).map_err(|error| self.failed(error))?;
            let response = self.agent.run(request).map_err(|error| self.failed(error))?;
            let status = response.status().as_u16();
            let next = header(&response, "location").and_then(|location| redirect(&uri, location));
            responses.push(response);
            match (status, next) {
                (300..=399, Some(next)) => uri = next,
                (401 | 403, _) if at_home => {
                    let id = self.repository.id.clone();
                    let similar = self.repository.similar();
                    return Err(SourceError::Denied { id, status, similar });
                }
                _ => return Ok(responses),
            }
        }
        Err(self.failed(format!("too many redirects: more than {REDIRECTS_MAX}")))
    }

    /// Makes `link` lead to the file, by way of `blob`.
    fn store(
        &self,
        listing: &Listing,
        blob: &Path,
        link: &Path,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<(), SourceError> {
        // Told to delete a damaged file, a user deletes the link and leaves the blob.
        if !store::has_size(blob, listing.size) {
            self.download(listing, blob, progress)?;
        }
        store::link_blob(blob, link, &listing.etag).map_err(SourceError::io("create", link))
    }

    fn download(
        &self,
        Listing { etag, size, .. }: &Listing,
        blob: &Path,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<(), SourceError> {
        let unwritable = SourceError::io("write", blob);
        let mut partial = Partial::create(blob, etag).map_err(&unwritable)?;
        partial.resume(*size);
        loop {
            let is_resumed = partial.len().map_err(&unwritable)? > 0;
            self.complete(&mut partial, *size, progress)?;
            if partial.is_intact(*size).map_err(&unwritable)? {
                return partial.finish(*size).map_err(&unwritable);
            }
            partial.clear().map_err(&unwritable)?;
            // After a resumption the fault may be the earlier download's, so it is tried afresh.
            if !is_resumed {
                let cause = "what arrived has the wrong size or hash, and was discarded";
                return Err(self.failed(cause));
            }
        }
    }

    /// Brings `partial` to `size` bytes. Each transfer has to get further than the last.
    fn complete(
        &self,
        partial: &mut Partial<'_>,
        size: u64,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<(), SourceError> {
        let length = |it: &Partial<'_>| it.len().map_err(SourceError::io("write", &it.path));
        let mut done = length(partial)?;
        while done < size {
            let attempt = self.transfer(partial, done, size, progress);
            let before = std::mem::replace(&mut done, length(partial)?);
            if done <= before {
                return attempt.and(Err(self.failed("the transfer was cut short")));
            }
        }
        Ok(())
    }

    /// Appends what one request brings to `partial`, which holds `done` bytes.
    fn transfer(
        &self,
        partial: &mut Partial<'_>,
        mut done: u64,
        size: u64,
        progress: &mut dyn FnMut(Progress<'_>),
    ) -> Result<(), SourceError> {
        let response = self.get(done)?;
        if response.status() != 206 {
            partial.clear().map_err(SourceError::io("write", &partial.path))?;
            done = 0;
        }
        let mut body = response.into_body().into_reader().take(size - done);
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            progress(Progress { file: self.file, done: Bytes(done), total: Bytes(size) });
            let count = body.read(&mut buffer).map_err(|error| self.failed(error))?;
            let Some(chunk @ [_, ..]) = buffer.get(..count) else { return Ok(()) };
            partial.append(chunk).map_err(SourceError::io("write", &partial.path))?;
            done += count as u64;
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Where `location` leads from `uri`. Nothing leads from https to plain http.
fn redirect(uri: &Uri, location: &str) -> Option<Uri> {
    let scheme = uri.scheme_str()?;
    let authority = uri.authority()?;
    let next: Uri = match location.strip_prefix('/') {
        Some(rest) if rest.starts_with('/') => format!("{scheme}:{location}").parse(),
        Some(_) => format!("{scheme}://{authority}{location}").parse(),
        None => location.parse(),
    }
    .ok()?;
    [Some("https"), Some(scheme)].contains(&next.scheme_str()).then_some(next)
}
