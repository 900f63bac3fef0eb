//! How much RAM this process can still take without being killed.

use std::fs;
use std::path::Path;

use shardlock_core::Bytes;

/// The least of what the system has available and what each enclosing control group allows.
/// `None` where the system does not say.
pub fn available_ram() -> Option<Bytes> {
    let system =
        field("/proc/meminfo".as_ref(), "MemAvailable:").map(|kib| kib.saturating_mul(1024));
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let ours = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let root = Path::new("/sys/fs/cgroup");
    let v1 = Path::new("/sys/fs/cgroup/memory");
    let limits =
        Path::new(ours).ancestors().map(|group| room(&root.join(group), "memory.max", "anon"));
    limits
        .chain([room(v1, "memory.limit_in_bytes", "total_rss"), system])
        .flatten()
        .min()
        .map(Bytes)
}

/// A group's limit, less what it holds that cannot be reclaimed.
fn room(group: &Path, limit: &str, held: &str) -> Option<u64> {
    let limit: u64 = fs::read_to_string(group.join(limit)).ok()?.trim().parse().ok()?;
    Some(limit.saturating_sub(field(&group.join("memory.stat"), held).unwrap_or(0)))
}

/// The number after the word `name`.
fn field(file: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.split_whitespace().skip_while(|&word| word != name).nth(1)?.parse().ok()
}
