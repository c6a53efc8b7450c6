//! Only a holder of the job's secret is heard, and nobody else can hold up its start.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use roundel::{ErrorKind, UniqueId};
use roundel_tests::{here, in_processes};

use crate::support::*;

/// Where an id's bytes hold its name, its secret, and then its address.
const NAME: usize = 12;
const SECRET: usize = 28;
const ADDRESS: usize = 44;

#[test]
fn start_up_completes_among_strays() {
    // In a process of its own, so that the only listeners are this job's.
    in_processes(1, here, |_| {
        let id = over_sockets().unique_id().unwrap();
        let join = move |rank| {
            thread::spawn(move || all_reduce(&over_sockets().init_rank(&id, rank, 2)?, 1000))
        };
        let first = join(0);
        while ports(LISTENING).len() < 2 {
            thread::sleep(Duration::from_millis(1));
        }
        let mut silent = Vec::new();
        for port in ports(LISTENING) {
            let call = || TcpStream::connect(("127.0.0.1", port)).unwrap();
            for bytes in [
                &b""[..],
                b"abc",
                b"GET / HTTP/1.1\r\n\r\n",
                &[0; 4],
                &[70, 0, 0, 0].repeat(30),
            ] {
                call().write_all(bytes).unwrap();
            }
            silent.extend((0..150).map(|_| call()));
        }
        let mut forged = id.to_bytes();
        forged[SECRET] ^= 1;
        let error = over_sockets()
            .init_rank(&UniqueId::from_bytes(&forged).unwrap(), 1, 2)
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Mismatch && error.to_string().contains("different secrets"),
            "{error}"
        );

        let mut other_job = id.to_bytes();
        other_job[NAME] ^= 1;
        let error = over_sockets()
            .init_rank(&UniqueId::from_bytes(&other_job).unwrap(), 1, 2)
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");

        join(1).join().unwrap().unwrap();
        first.join().unwrap().unwrap();
    });
}

#[test]
fn another_wire_version_is_named() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut bytes = UniqueId::local().unwrap().to_bytes();
    let port = listener.local_addr().unwrap().port();
    // Some IPv4 address, and a port in groups of seven bits.
    let address = [
        1,
        0,
        127,
        0,
        0,
        1,
        port as u8 | 128,
        (port >> 7) as u8 | 128,
        (port >> 14) as u8,
    ];
    bytes[ADDRESS..][..9].copy_from_slice(&address);
    let server = thread::spawn(move || {
        let (mut caller, _) = listener.accept().unwrap();
        caller
            .write_all(&[&b"ROUNDEL\0"[..], &99_u32.to_le_bytes(), &[0; 16]].concat())
            .unwrap();
        caller.read(&mut [0]).unwrap()
    });
    let error = on_loopback()
        .init_rank(&UniqueId::from_bytes(&bytes).unwrap(), 1, 2)
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::Mismatch && error.to_string().contains(" and 99"),
        "{error}"
    );
    assert_eq!(server.join().unwrap(), 0, "it must be sent nothing");
}
