//! A hub on the loopback interface, which serves one model and logs what it is asked.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use ring::digest::{SHA256, digest};

pub(crate) const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
/// Keeps a client from waiting before it asks again.
pub(crate) const AT_ONCE: &str = "retry-after: 0";

#[derive(Default)]
pub(crate) struct State {
    pub(crate) files: BTreeMap<String, Vec<u8>>,
    /// Where requests are sent on to, with their own path appended.
    pub(crate) redirect: Option<String>,
    /// The status of every answer.
    pub(crate) status: Option<u16>,
    /// A method in lower case, and the status and header that its next request gets. In order.
    pub(crate) refusals: VecDeque<(&'static str, u16, &'static str)>,
    /// No byte at this offset or beyond is ever sent.
    pub(crate) cut_at: Option<usize>,
    /// The most bytes that one answer carries.
    pub(crate) burst: Option<usize>,
    pub(crate) ignores_ranges: bool,
    pub(crate) corrupts: bool,
    /// Each request's head, in lower case.
    pub(crate) requests: Vec<String>,
}

pub(crate) struct Server {
    pub(crate) address: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub(crate) fn start(files: &[(&str, Vec<u8>)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let files = files.iter().map(|(name, bytes)| ((*name).to_owned(), bytes.clone())).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| serve(stream, &shared))
        });
        Self { address, state }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn asked(&self, words: &[&str]) -> usize {
        let state = self.state();
        state.requests.iter().filter(|head| words.iter().all(|word| head.contains(word))).count()
    }
}

pub(crate) fn etag(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn serve(mut stream: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head =
        lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n").to_lowercase();
    let mut state = state.lock().unwrap();
    let (status, headers, body) = match state.refusals.front().copied() {
        Some((method, status, header)) if head.starts_with(method) => {
            state.refusals.pop_front();
            (status, vec!["content-length: 4".to_owned(), header.to_owned()], b"busy".to_vec())
        }
        _ => answer(&state, &head),
    };
    let body = if head.starts_with("head") { Vec::new() } else { body };
    state.requests.push(head);
    let top =
        format!("HTTP/1.1 {status} -\r\nconnection: close\r\n{}\r\n\r\n", headers.join("\r\n"));
    // A client that wants only the header hangs up early.
    let _ = stream.write_all(&[top.as_bytes(), &body].concat());
}

fn answer(state: &State, head: &str) -> (u16, Vec<String>, Vec<u8>) {
    let path = head.split(' ').nth(1).unwrap();
    let file = state.files.get(path.rsplit('/').next().unwrap());
    let empty = "content-length: 0".to_owned();
    let (None, Some(file)) = (state.status, file) else {
        return (state.status.unwrap_or(404), vec![empty, AT_ONCE.to_owned()], Vec::new());
    };
    let commit = format!("x-repo-commit: {COMMIT}");
    if let Some(to) = state.redirect.as_ref().filter(|_| !path.starts_with("/moved")) {
        let linked = [
            format!("x-linked-etag: \"{}\"", etag(file)),
            format!("x-linked-size: {}", file.len()),
        ];
        return (
            302,
            [&[commit, empty, format!("location: {to}{path}")][..], &linked].concat(),
            Vec::new(),
        );
    }
    let range = head.split_once("range: bytes=").filter(|_| !state.ignores_ranges);
    let from: usize = range.map_or(0, |(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
    let sent = file.iter().take(state.cut_at.unwrap_or(usize::MAX)).skip(from);
    let body =
        sent.take(state.burst.unwrap_or(usize::MAX)).map(|byte| byte ^ u8::from(state.corrupts));
    let length = format!("content-length: {}", file.len() - from);
    let headers = vec![commit, length, format!("etag: \"{}\"", etag(file))];
    (if from > 0 { 206 } else { 200 }, headers, body.collect())
}
