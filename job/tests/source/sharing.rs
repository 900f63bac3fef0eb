//! Several processes and users of one cache.

#![cfg(unix)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::hub::{Client, WEIGHTS, files};
use crate::server::{COMMIT, etag};
use crate::weights;

fn lock_file(client: &Client) -> PathBuf {
    let name = format!("{}.lock", etag(&weights(|_| true)));
    client.root.path().join("hub/.locks/models--owner--tiny").join(name)
}

fn names(client: &Client, folder: &str) -> Vec<String> {
    let entries = client.cached(folder).read_dir().unwrap();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[track_caller]
fn assert_tidy(client: &Client) {
    assert_eq!(names(client, "blobs"), [etag(&weights(|_| true))]);
    assert_eq!(names(client, &format!("snapshots/{COMMIT}")), [WEIGHTS]);
    assert_eq!(names(client, "refs"), ["main"]);
}

#[test]
fn a_rank_that_gets_the_lock_too_spoils_nothing() {
    // The second rank comes in midway through the first's download, and finishes or is cut off.
    for cut_at in [None, Some(3000)] {
        let client = Client::new(&files());
        client.server.state().burst = Some(1500);
        let mut second = None;
        let first = client.source("owner/tiny", false).file(WEIGHTS, &mut |progress| {
            if progress.done.0 >= 1500 && second.is_none() {
                // With the lock's file gone, the next caller locks a new one at once.
                fs::remove_file(lock_file(&client)).unwrap();
                client.server.state().cut_at = cut_at;
                second = Some(client.fetch());
                client.server.state().cut_at = None;
            }
        });
        assert_eq!(fs::read(first.unwrap()).unwrap(), weights(|_| true));
        assert_eq!(second.unwrap().ok(), cut_at.is_none().then(|| weights(|_| true)));
        assert_tidy(&client);
    }
}

#[test]
fn many_ranks_with_no_lock_at_all_each_get_the_file() {
    for _ in 0..3 {
        let client = Client::new(&files());
        client.server.state().burst = Some(2500);
        fs::create_dir(client.root.path().join("hub")).unwrap();
        fs::write(client.root.path().join("hub/.locks"), "").unwrap();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert_eq!(client.fetch().unwrap(), weights(|_| true)));
            }
        });
        assert_tidy(&client);
    }
}

#[test]
fn failures_leave_one_file_to_resume_from() {
    let client = Client::new(&files());
    for cut_at in [1000, 2000, 500] {
        client.server.state().cut_at = Some(cut_at);
        client.fetch().unwrap_err();
        assert_eq!(names(&client, "blobs").len(), 1);
    }
    client.server.state().cut_at = None;
    client.server.state().requests.clear();
    client.fetch().unwrap();
    assert_eq!((client.server.asked(&["get"]), client.server.asked(&["bytes=2000-"])), (1, 1));
    assert_tidy(&client);
}

#[test]
fn what_a_killed_process_left_is_resumed_and_removed_even_if_it_is_wrong() {
    let bytes = weights(|_| true);
    for (left, downloads) in [(&bytes[..1000], 1), (&[7; 1000][..], 2)] {
        let client = Client::new(&files());
        let blob = |end: &str| client.cached(&format!("blobs/{}.{end}", etag(&bytes)));
        fs::create_dir_all(client.cached("blobs")).unwrap();
        fs::write(blob("shardlock-0123456789abcdef.incomplete"), left).unwrap();
        fs::write(blob("89abcdef.incomplete"), [0; 2000]).unwrap();
        assert_eq!(client.fetch().unwrap(), bytes);
        assert_eq!(client.server.asked(&["bytes=1000-"]), 1);
        assert_eq!(client.server.asked(&["get"]), downloads);
        fs::remove_file(blob("89abcdef.incomplete")).expect("huggingface_hub's file is left alone");
        assert_tidy(&client);
    }
}

#[test]
fn the_group_can_take_a_lock() {
    let client = Client::new(&files());
    client.fetch().unwrap();
    assert_eq!(lock_file(&client).metadata().unwrap().permissions().mode() & 0o777, 0o664);
}
