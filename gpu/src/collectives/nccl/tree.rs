//! Carries notes between the ranks' CPUs, over TCP connections that form a tree.
//!
//! Through the GPUs, a vote would wait for every collective that is queued ahead of it. Here notes
//! go up to rank 0, each rank adding its own to its children's, and all of them come down again.
//! With eight children to a rank, 512 ranks are three hops from rank 0.
//!
//! Like NCCL's own connections, these trust the network. A rank listens only while the group starts,
//! on the interface that NCCL has chosen, and a random word keeps strangers out.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use crate::collectives::NOTE_BYTES_MAX;
use crate::device::{DeviceError, Result};

const CHILDREN_MAX: usize = 8;
/// How long connecting may take, before notes go through the GPUs instead.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Tree {
    rank: usize,
    size: usize,
    parent: Option<Branch>,
    children: Vec<Branch>,
}

/// The connection to one other rank.
struct Branch {
    rank: usize,
    socket: TcpStream,
}

/// Where a rank waits for its children.
struct Door {
    listener: TcpListener,
    password: u64,
}

impl Tree {
    /// Connects the ranks, which can already `exchange` notes in a slower way. `root` is an address
    /// that they all reach. They all get `None` if any of them cannot connect.
    pub(super) fn grow(
        (rank, size): (usize, usize),
        root: Option<SocketAddr>,
        mut exchange: impl FnMut(&[u8]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Option<Self>> {
        let door = root.and_then(|root| Door::open(root).ok());
        let invitation = door.as_ref().and_then(|door| door.invitation().ok());
        let invitations = exchange(invitation.unwrap_or_default().as_bytes())?;
        let connect = |door: Door| {
            let parent = rank.checked_sub(1).map(|below| below / CHILDREN_MAX);
            let parent = parent.map(|parent| Branch::call(parent, &invitations[parent], rank));
            let children = rank * CHILDREN_MAX + 1..size.min((rank + 1) * CHILDREN_MAX + 1);
            let parent = parent.transpose().ok()?;
            let children = door.admit(children).ok()?;
            Some(Self { rank, size, parent, children })
        };
        let all_listen = invitations.iter().all(|invitation| !invitation.is_empty());
        let tree = door.filter(|_| all_listen).and_then(connect);
        let connected = exchange(&[u8::from(tree.is_some())])?;
        Ok(tree.filter(|_| connected.iter().all(|note| note == &[1])))
    }

    pub(super) fn exchange(&self, note: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        let start = Instant::now();
        let left = || timeout.saturating_sub(start.elapsed());
        let lost = |branch: &Branch, error: io::Error| match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                DeviceError::Timeout { operation: "exchange", waited: timeout }
            }
            _ => {
                let reason =
                    format!("rank {} has left, or has lost another ({error})", branch.rank);
                DeviceError::GroupBroken { operation: "exchange", reason }
            }
        };
        let len_max = self.size * (8 + NOTE_BYTES_MAX);
        let mut records = [&word(self.rank), &word(note.len()), note].concat();
        for child in &self.children {
            records.extend(child.receive(len_max, left()).map_err(|error| lost(child, error))?);
        }
        if let Some(parent) = &self.parent {
            let all = parent.send(&records, left()).and_then(|()| parent.receive(len_max, left()));
            records = all.map_err(|error| lost(parent, error))?;
        }
        for child in &self.children {
            // The round is complete. A child that has gone since is missed in the next one.
            let _ = child.send(&records, timeout);
        }
        in_rank_order(&records, self.size).ok_or_else(|| DeviceError::GroupBroken {
            operation: "exchange",
            reason: "the ranks' notes arrived damaged".to_owned(),
        })
    }
}

fn word(number: usize) -> [u8; 4] {
    (number as u32).to_le_bytes()
}

/// Each record is a rank, a length, and a note of that length.
fn in_rank_order(mut records: &[u8], size: usize) -> Option<Vec<Vec<u8>>> {
    let mut notes = vec![None; size];
    while let Some((rank, rest)) = records.split_first_chunk() {
        let (len, rest) = rest.split_first_chunk()?;
        let (note, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        *notes.get_mut(u32::from_le_bytes(*rank) as usize)? = Some(note.to_vec());
        records = rest;
    }
    notes.into_iter().collect()
}

impl Door {
    fn open(root: SocketAddr) -> io::Result<Self> {
        // Connecting a datagram socket sends nothing, and picks our own address on the way there.
        let probe = match root {
            SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
            SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
        }?;
        probe.connect(root)?;
        let mut address = probe.local_addr()?;
        address.set_port(0);
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, password: RandomState::new().hash_one(0) })
    }

    fn invitation(&self) -> io::Result<String> {
        Ok(format!("{} {}", self.listener.local_addr()?, self.password))
    }

    fn admit(self, ranks: Range<usize>) -> io::Result<Vec<Branch>> {
        let start = Instant::now();
        let mut children = Vec::new();
        while children.len() < ranks.len() {
            if start.elapsed() >= 2 * PATIENCE {
                return Err(ErrorKind::TimedOut.into());
            }
            match self.listener.accept() {
                Ok((socket, _)) => children.extend(self.greet(socket, &ranks)),
                Err(_) => thread::sleep(Duration::from_micros(200)),
            }
        }
        Ok(children)
    }

    /// Hangs up on a caller that is not one of `ranks`.
    fn greet(&self, socket: TcpStream, ranks: &Range<usize>) -> Option<Branch> {
        socket.set_nonblocking(false).and_then(|()| socket.set_nodelay(true)).ok()?;
        let caller = Branch { rank: 0, socket };
        let greeting = String::from_utf8(caller.receive(64, PATIENCE).ok()?).ok()?;
        let rank = greeting.strip_prefix(&format!("{} ", self.password))?.parse().ok()?;
        ranks.contains(&rank).then_some(())?;
        Some(Branch { rank, socket: caller.socket })
    }
}

impl Branch {
    fn call(rank: usize, invitation: &[u8], our_rank: usize) -> io::Result<Self> {
        let invitation = String::from_utf8_lossy(invitation);
        let (address, password) = invitation.split_once(' ').ok_or(ErrorKind::InvalidData)?;
        let address = address.parse().map_err(io::Error::other)?;
        let branch = Self { rank, socket: TcpStream::connect_timeout(&address, PATIENCE)? };
        branch.socket.set_nodelay(true)?;
        branch.send(format!("{password} {our_rank}").as_bytes(), PATIENCE).map(|()| branch)
    }

    fn send(&self, message: &[u8], timeout: Duration) -> io::Result<()> {
        self.socket.set_write_timeout(Some(timeout.max(Duration::from_millis(1))))?;
        (&self.socket).write_all(&[&word(message.len()), message].concat())
    }

    fn receive(&self, len_max: usize, timeout: Duration) -> io::Result<Vec<u8>> {
        self.socket.set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
        let mut len = [0; 4];
        (&self.socket).read_exact(&mut len)?;
        let len = u32::from_le_bytes(len) as usize;
        if len > len_max {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut message = vec![0; len];
        (&self.socket).read_exact(&mut message).map(|()| message)
    }
}

impl Drop for Tree {
    /// Closing is not enough, since a forked process may hold the sockets too.
    fn drop(&mut self) {
        for branch in self.parent.iter().chain(&self.children) {
            let _ = branch.socket.shutdown(Shutdown::Both);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collectives::{Collectives, InProcess};
    use crate::threads::on_threads;

    const TIMEOUT: Duration = Duration::from_secs(600);

    /// The trees of `size` ranks, where `blind` knows no address.
    fn grow(size: usize, blind: Option<usize>) -> Vec<Option<Tree>> {
        let grow = |mut group: InProcess| {
            let rank = group.rank();
            let root = (blind != Some(rank)).then_some((Ipv4Addr::LOCALHOST, 9).into());
            Tree::grow((rank, size), root, |note| {
                let notes = group.exchange(note)?;
                // A stranger calls rank 0 ahead of rank 1.
                if let (1, Ok(text)) = (rank, str::from_utf8(&notes[0]))
                    && let Some((address, _)) = text.split_once(' ')
                {
                    let _ = Branch::call(0, format!("{address} 7").as_bytes(), 1);
                }
                Ok(notes)
            })
        };
        on_threads(InProcess::group(size, TIMEOUT), grow).unwrap()
    }

    #[test]
    fn three_levels_hear_every_note_and_all_miss_a_rank_that_leaves() {
        let mut trees = Vec::from_iter(grow(75, None).into_iter().map(Option::unwrap));
        let note = |rank: usize| vec![rank as u8; [NOTE_BYTES_MAX, 0, 5][rank % 3]];
        let heard = on_threads(&trees, |tree| tree.exchange(&note(tree.rank), TIMEOUT)).unwrap();
        assert!(heard.into_iter().all(|notes| notes.into_iter().eq((0..75).map(note))));

        trees.pop();
        let missed = on_threads(trees, |tree| Ok(tree.exchange(b"", TIMEOUT))).unwrap();
        assert!(missed.iter().all(|it| matches!(it, Err(DeviceError::GroupBroken { .. }))));
    }

    #[test]
    fn a_silent_rank_is_a_timeout() {
        let waited = Duration::from_millis(10);
        let trees = grow(2, None);
        let alone = trees[1].as_ref().unwrap().exchange(b"", waited);
        assert_eq!(alone, Err(DeviceError::Timeout { operation: "exchange", waited }));
    }

    #[test]
    fn no_rank_has_a_tree_if_one_cannot_listen() {
        assert!(grow(3, Some(2)).iter().all(Option::is_none));
    }
}
