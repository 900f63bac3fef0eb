//! A hub that turns requests away for a while.

use crate::hub::{Client, WEIGHTS, files};
use crate::server::{AT_ONCE, Server};
use crate::{CONFIG, architecture, weights};

#[test]
fn listings_and_downloads_are_asked_for_again() {
    let client = Client::new(&files());
    for method in ["head", "get"] {
        let refusals = [429, 500, 502, 503, 504].map(|status| (method, status, AT_ONCE));
        client.server.state().refusals.extend(refusals);
    }
    assert_eq!(client.fetch().unwrap(), weights(|_| true));
    assert_eq!((client.server.asked(&["head"]), client.server.asked(&["get"])), (6, 6));
}

#[test]
fn a_refusal_that_names_no_wait_is_asked_again_too() {
    let client = Client::new(&files());
    client.server.state().refusals.push_back(("get", 503, "server: busy"));
    assert_eq!(client.fetch().unwrap(), weights(|_| true));
}

#[test]
fn a_read_of_headers_alone_is_asked_for_again() {
    let config = ("config.json", CONFIG.replace("llama", "novel").into_bytes());
    let client = Client::new(&[config, (WEIGHTS, weights(|_| true))]);
    let source = client.source("owner/tiny", false);
    source.file("config.json", &mut |_| {}).unwrap();
    client.server.state().refusals.extend([("head", 429, AT_ONCE), ("get", 429, AT_ONCE)]);
    assert_eq!(source.architecture().unwrap().parameters(), architecture().parameters());
    assert_eq!(client.server.asked(&["get", WEIGHTS]), 2);
}

#[test]
fn busy_storage_is_reached_again_through_the_hub_and_the_download_goes_on() {
    let client = Client::new(&files());
    let storage = Server::start(&files());
    client.server.state().redirect = Some(storage.address.clone());
    storage.state().burst = Some(3000);
    let path = client.source("owner/tiny", false).file(WEIGHTS, &mut |progress| {
        if progress.done.0 == 0 {
            storage.state().refusals.push_back(("get", 503, AT_ONCE));
        }
    });
    assert_eq!(std::fs::read(path.unwrap()).unwrap(), weights(|_| true));
    let resumed = ["bytes=3000-"];
    assert_eq!((client.server.asked(&resumed), storage.asked(&resumed)), (2, 2));
    assert_eq!(storage.asked(&["secret"]), 0);
}

#[test]
fn asking_again_has_an_end() {
    for (status, header, requests, expected) in [
        (503, AT_ONCE, 6, "status 503, also after 5 retries"),
        (429, "retry-after: 3600", 1, "a wait of 3600 s (try later, or set HF_TOKEN"),
        (429, "ratelimit: \"resolvers\";r=0;t=900", 1, "a wait of 901 s"),
        (400, AT_ONCE, 1, "status 400"),
    ] {
        let client = Client::new(&files());
        client.server.state().refusals.extend([("get", status, header); 10]);
        let message = client.fetch().unwrap_err();
        assert!(message.contains(expected), "{message}");
        assert_eq!(client.server.asked(&["get"]), requests, "{message}");
        assert_eq!(client.cached("blobs").read_dir().unwrap().count(), 0);
    }
}
