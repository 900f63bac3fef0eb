//! Settings files of format 1 open in every release, and mean what they meant.

use std::path::Path;

use shardlock_worker::Config;

use crate::fixtures::Folder;

fn kept(name: &str) -> Config {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/settings-1");
    Config::read(&folder.join(name), &[]).unwrap_or_else(|error| panic!("{name}: {error}"))
}

#[test]
fn every_key_opens() {
    let Config { batch, critic, .. } = kept("every-key.toml");
    assert_eq!((batch.micro_batch_sequences, critic.streamed_optimizer), (Some(3), true));
    assert_eq!(kept("alternatives.toml").batch.tokens, Some(2048));
}

#[test]
fn the_defaults_stay() {
    let written = kept("defaults.toml");
    let mut defaults = Config::default();
    defaults.folder = written.folder.clone();
    defaults.actor.source = Some("models/base".to_owned());
    defaults.reward.model = Some("models/judge".to_owned());
    assert_eq!(written, defaults);
}

#[test]
fn a_newer_format_is_refused_by_its_version_and_not_by_its_keys() {
    let folder = Folder::new();
    folder.write("newer.toml", "actor.novelty = 1\nformat = 2\n");
    let message = folder.config("newer.toml", "").unwrap_err().to_string();
    assert!(message.contains("`format` is 2, and this release reads only format 1"), "{message}");
}
