use std::fs;
use std::path::PathBuf;

use shardlock_job::source::{Hub, Source};
use tempfile::TempDir;

use crate::server::{COMMIT, Server, etag};
use crate::{CONFIG, architecture, indexed_weights, weights};

pub(crate) const WEIGHTS: &str = "model.safetensors";

pub(crate) struct Client {
    pub(crate) root: TempDir,
    pub(crate) server: Server,
}

pub(crate) fn files() -> [(&'static str, Vec<u8>); 2] {
    [("config.json", CONFIG.into()), (WEIGHTS, weights(|_| true))]
}

impl Client {
    pub(crate) fn new(files: &[(&str, Vec<u8>)]) -> Self {
        Self { root: tempfile::tempdir().unwrap(), server: Server::start(files) }
    }

    pub(crate) fn source(&self, id: &str, offline: bool) -> Source {
        let cache = self.root.path().join("hub");
        let endpoint = self.server.address.clone();
        let hub = Hub { cache, endpoint, token: Some("secret".to_owned()), offline };
        Source::with_hub(id, self.root.path(), hub).unwrap()
    }

    pub(crate) fn fetch(&self) -> Result<Vec<u8>, String> {
        let path = self.source("owner/tiny", false).file(WEIGHTS, &mut |_| {});
        path.map(|path| fs::read(path).unwrap()).map_err(|error| error.to_string())
    }

    pub(crate) fn cached(&self, path: &str) -> PathBuf {
        self.root.path().join("hub/models--owner--tiny").join(path)
    }
}

#[test]
fn a_download_fills_the_cache_as_huggingface_hub_would() {
    let client = Client::new(&files());
    let bytes = weights(|_| true);
    let source = client.source("owner/tiny", false);
    assert_eq!(source.architecture().unwrap(), architecture());
    assert_eq!(client.server.asked(&[WEIGHTS]), 0);

    let mut reported = Vec::new();
    let online = source.checkpoint(&architecture(), &mut |p| reported.push((p.done.0, p.total.0)));
    assert_eq!(reported.last(), Some(&(bytes.len() as u64, bytes.len() as u64)));
    assert_eq!(client.server.asked(&["get", COMMIT, WEIGHTS]), 1);
    assert_eq!(fs::read_to_string(client.cached("refs/main")).unwrap(), COMMIT);
    assert_eq!(fs::read(client.cached(&format!("snapshots/{COMMIT}/{WEIGHTS}"))).unwrap(), bytes);
    assert_eq!(client.cached(&format!("blobs/{}", etag(&bytes))).exists(), cfg!(unix));

    let requests = client.server.asked(&[]);
    let again = source.checkpoint(&architecture(), &mut |_| {});
    assert_eq!((again.unwrap(), client.server.asked(&[])), (online.unwrap(), requests));
    assert_eq!(
        client.source("hub/models--owner--tiny", true).architecture().unwrap(),
        architecture()
    );
}

#[test]
fn indexed_weights_are_all_downloaded() {
    let client = Client::new(&indexed_weights());
    client.source("owner/tiny", false).checkpoint(&architecture(), &mut |_| {}).unwrap();
    assert!(client.source("owner/tiny", true).checkpoint(&architecture(), &mut |_| {}).is_ok());
}

#[test]
fn the_cache_wins_over_the_built_in_table() {
    let client = Client::new(&files());
    let source = client.source("Qwen/Qwen2.5-7B", false);
    assert_ne!(source.architecture().unwrap(), architecture());
    assert_eq!(client.server.asked(&[]), 0);
    source.file("config.json", &mut |_| {}).unwrap();
    assert_eq!(source.architecture().unwrap(), architecture());
}

#[test]
fn an_unknown_architecture_is_read_from_the_hub_without_keeping_weights() {
    let config = ("config.json", CONFIG.replace("llama", "novel").into_bytes());
    let client = Client::new(&[config, (WEIGHTS, weights(|_| true))]);
    let found = client.source("owner/tiny", false).architecture().unwrap();
    assert_eq!(found.parameters(), architecture().parameters());
    assert!(!client.cached(&format!("snapshots/{COMMIT}/{WEIGHTS}")).exists());
}

#[test]
fn offline_asks_nothing() {
    let client = Client::new(&files());
    let message = client.source("owner/tiny", true).architecture().unwrap_err().to_string();
    assert!(message.contains("HF_HUB_OFFLINE"), "{message}");
    assert_eq!(client.server.asked(&[]), 0);
}

#[test]
fn the_token_follows_redirects_only_within_the_endpoint() {
    let client = Client::new(&files());
    let storage = Server::start(&files());
    client.server.state().redirect = Some(storage.address.clone());
    assert_eq!(client.fetch().unwrap(), weights(|_| true));
    assert_eq!((storage.asked(&["get"]), storage.asked(&["secret"])), (1, 0));

    let client = Client::new(&files());
    client.server.state().redirect = Some("/moved".to_owned());
    client.fetch().unwrap();
    assert_eq!(client.server.asked(&["get /moved", "bearer secret"]), 1);
}

#[test]
fn an_interrupted_download_leaves_no_file_and_resumes() {
    for ignores_ranges in [false, true] {
        let client = Client::new(&files());
        client.server.state().cut_at = Some(1000);
        client.server.state().ignores_ranges = ignores_ranges;
        assert!(client.fetch().unwrap_err().contains("cannot download"));
        assert!(!client.cached("snapshots").exists());

        client.server.state().cut_at = None;
        client.server.state().requests.clear();
        assert_eq!(client.fetch().unwrap(), weights(|_| true));
        assert_eq!((client.server.asked(&["get"]), client.server.asked(&["bytes=1000-"])), (1, 1));
    }
}

#[test]
fn a_connection_that_keeps_dropping_still_gets_there() {
    let client = Client::new(&files());
    client.server.state().burst = Some(1500);
    assert_eq!(client.fetch().unwrap(), weights(|_| true));
}

#[test]
fn corrupt_bytes_are_discarded() {
    let client = Client::new(&files());
    client.server.state().corrupts = true;
    assert!(client.fetch().unwrap_err().contains("wrong size or hash"));
    client.server.state().corrupts = false;
    assert_eq!(client.fetch().unwrap(), weights(|_| true));
}

#[test]
fn deleting_a_truncated_file_as_advised_gets_it_downloaded_again() {
    let client = Client::new(&files());
    client.fetch().unwrap();
    let path = client.cached(&format!("snapshots/{COMMIT}/{WEIGHTS}"));
    fs::File::options().write(true).open(&path).unwrap().set_len(3000).unwrap();
    let error = client.source("owner/tiny", true).checkpoint(&architecture(), &mut |_| {});
    assert!(error.unwrap_err().to_string().contains("delete it"));
    fs::remove_file(path).unwrap();
    assert_eq!(client.fetch().unwrap(), weights(|_| true));
}

#[test]
fn ranks_that_start_together_download_once() {
    let client = Client::new(&files());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(client.fetch().unwrap(), weights(|_| true)));
        }
    });
    assert_eq!(client.server.asked(&["get"]), 1);
}

#[test]
fn a_refusal_says_what_to_try() {
    let client = Client::new(&files());
    let message = || client.source("Qwen/Qwen3-8C", false).architecture().unwrap_err().to_string();
    for (status, expected) in
        [(401, "HF_TOKEN"), (404, "did you mean \"Qwen/Qwen3-8B\""), (503, "status 503")]
    {
        client.server.state().status = Some(status);
        assert!(message().contains(expected), "{}", message());
    }
    client.server.state().status = None;
    client.server.state().redirect = Some(String::new());
    assert!(message().contains("too many redirects"), "{}", message());
}
