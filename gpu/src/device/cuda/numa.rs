//! Takes pinned memory from the NUMA node that the GPU is attached to.
//!
//! Memory of another socket makes every move cross the link between the sockets as well.

use std::fs;
use std::path::Path;

pub(super) const PCI_DEVICES: &str = "/sys/bus/pci/devices";

/// The node of the PCI device `bus_id`. Linux says -1 where there is only one, or none is known.
pub(super) fn node_of(devices: &Path, bus_id: &str) -> Option<usize> {
    let file = devices.join(bus_id.to_ascii_lowercase()).join("numa_node");
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// Runs `allocate` while this thread prefers memory of `node`, and takes any other if that is full.
///
/// A thread that has a policy already, as from `numactl`, keeps it. So does one that may not set any.
#[cfg(target_os = "linux")]
pub(super) fn preferring<T>(node: Option<usize>, allocate: impl FnOnce() -> T) -> T {
    let is_set = node.is_some_and(|node| {
        policy() == Some(libc::MPOL_DEFAULT) && set_policy(libc::MPOL_PREFERRED, Some(node))
    });
    let allocated = allocate();
    if is_set {
        set_policy(libc::MPOL_DEFAULT, None);
    }
    allocated
}

#[cfg(not(target_os = "linux"))]
pub(super) fn preferring<T>(_node: Option<usize>, allocate: impl FnOnce() -> T) -> T {
    allocate()
}

#[cfg(target_os = "linux")]
fn policy() -> Option<libc::c_int> {
    let mut mode = 0;
    // SAFETY: with no mask, address or flags, the call writes only the mode.
    let status = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0_u64, 0_u64, 0_u64, 0_u64)
    };
    (status == 0).then_some(mode)
}

#[cfg(target_os = "linux")]
fn set_policy(mode: libc::c_int, node: Option<usize>) -> bool {
    const NODES_MAX: usize = 1024;
    let mut mask = [0_u64; NODES_MAX / 64];
    if let Some(node) = node.filter(|&node| node < NODES_MAX) {
        mask[node / 64] = 1 << (node % 64);
    }
    // SAFETY: the kernel reads one bit fewer than it is told, which is exactly the mask.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), NODES_MAX + 1) == 0 }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_node_is_read_under_the_bus_id_in_lower_case() {
        let devices = tempfile::tempdir().unwrap();
        for (id, node) in [("0000:3b:00.0", "1\n"), ("0000:af:00.0", "-1\n")] {
            fs::create_dir(devices.path().join(id)).unwrap();
            fs::write(devices.path().join(id).join("numa_node"), node).unwrap();
        }
        let nodes = ["0000:3B:00.0", "0000:AF:00.0", "0000:00:00.0"];
        assert_eq!(nodes.map(|id| node_of(devices.path(), id)), [Some(1), None, None]);
    }

    #[test]
    fn the_preference_lasts_for_the_allocation_and_yields_to_the_users() {
        // A kernel without NUMA, or a container that forbids it, has no policy to see.
        let is_possible = set_policy(libc::MPOL_DEFAULT, None);
        let expect = |mode| is_possible.then_some(mode);
        assert_eq!(preferring(Some(0), policy), expect(libc::MPOL_PREFERRED));
        assert_eq!(policy(), expect(libc::MPOL_DEFAULT));
        set_policy(libc::MPOL_BIND, Some(0));
        assert_eq!(preferring(Some(0), policy), expect(libc::MPOL_BIND));
        assert_eq!(policy(), expect(libc::MPOL_BIND));
    }
}
