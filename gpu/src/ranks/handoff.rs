//! Carries NCCL's id from rank 0 to the other processes of a launch, which launchers do not do.
//!
//! A rank sends one line that names the launch and itself, and gets the id back. Like NCCL's own
//! start-up this trusts the network; the line only keeps launches apart.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use super::Place;
use crate::collectives::NcclId;
use crate::device::{DeviceError, Result};

const RETRY: Duration = Duration::from_millis(20);
/// How long one connection may keep either side waiting.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);
const LINE_BYTES_MAX: u64 = 1024;

pub(super) fn share(
    place: &Place,
    generate: impl FnOnce() -> Result<NcclId>,
    timeout: Duration,
) -> Result<NcclId> {
    match place.rank {
        0 if place.size == 1 => generate(),
        0 => generate().and_then(|id| serve(place, id, timeout).map(|()| id)),
        _ => fetch(place, timeout),
    }
}

fn greeting(place: &Place) -> String {
    format!("shardlock {:?} of {} rank ", place.identity, place.size)
}

fn serve(place: &Place, id: NcclId, timeout: Duration) -> Result<()> {
    let Place { port, size, .. } = *place;
    let listener = listen(place).map_err(|error| {
        DeviceError::Launch(format!("cannot listen on port {port}: {error}; set SHARDLOCK_PORT"))
    })?;
    let start = Instant::now();
    let mut served = HashSet::from([0]);
    while let Some(absent) = (0..size).find(|rank| !served.contains(rank)) {
        if start.elapsed() >= timeout {
            let problem = format!("rank {absent} did not reach port {port} within {timeout:?}");
            return Err(DeviceError::Launch(problem));
        }
        match listener.accept() {
            // A caller that is not one of ours is hung up on.
            Ok((caller, _)) => served.extend(answer(&caller, place, id).ok()),
            Err(_) => thread::sleep(RETRY),
        }
    }
    Ok(())
}

fn listen(place: &Place) -> io::Result<TcpListener> {
    let listener = match place.host {
        None => TcpListener::bind((Ipv4Addr::LOCALHOST, place.port)),
        // On Linux the first takes both families; the second is for nodes without IPv6.
        Some(_) => TcpListener::bind((Ipv6Addr::UNSPECIFIED, place.port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, place.port))),
    }?;
    listener.set_nonblocking(true).map(|()| listener)
}

/// Returns the rank that was given the id.
fn answer(mut caller: &TcpStream, place: &Place, id: NcclId) -> io::Result<usize> {
    caller.set_nonblocking(false)?;
    caller.set_read_timeout(Some(CONNECTION_TIMEOUT))?;
    let mut line = String::new();
    BufReader::new(caller.take(LINE_BYTES_MAX)).read_line(&mut line)?;
    let rank = line.strip_prefix(&greeting(place)).and_then(|rank| rank.trim().parse().ok());
    let rank = rank.ok_or(io::ErrorKind::InvalidData)?;
    caller.write_all(&[line.as_bytes(), &id.0].concat()).map(|()| rank)
}

fn fetch(place: &Place, timeout: Duration) -> Result<NcclId> {
    let start = Instant::now();
    let host = place.host.as_deref().unwrap_or("127.0.0.1");
    loop {
        match ask(place, host) {
            Ok(id) => return Ok(id),
            Err(_) if start.elapsed() < timeout => thread::sleep(RETRY),
            Err(error) => {
                let port = place.port;
                let problem = format!("rank 0 did not answer at {host}:{port} within {timeout:?}");
                return Err(DeviceError::Launch(format!("{problem}: {error}")));
            }
        }
    }
}

fn ask(place: &Place, host: &str) -> io::Result<NcclId> {
    let mut connection = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in (host, place.port).to_socket_addrs()? {
        connection =
            connection.or_else(|_| TcpStream::connect_timeout(&address, CONNECTION_TIMEOUT));
    }
    let mut connection = connection?;
    let line = format!("{}{}\n", greeting(place), place.rank);
    // Rank 0 counts us as served once it answers, so outwait the strangers ahead of us.
    connection.set_read_timeout(Some(5 * CONNECTION_TIMEOUT))?;
    connection.write_all(line.as_bytes())?;
    let mut echo = vec![0; line.len()];
    let mut id = NcclId([0; 128]);
    connection.read_exact(&mut echo)?;
    if echo != line.as_bytes() {
        return Err(io::Error::other("something else is listening there; set SHARDLOCK_PORT"));
    }
    connection.read_exact(&mut id.0).map(|()| id)
}
