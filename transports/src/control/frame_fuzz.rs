//! Damaged control frames, from strangers and from holders of the secret.

use roundel_device::wire::Protocol;

use super::frame::{LONGEST_REQUEST, LONGEST_RESPONSE, Nonce, Session, frame_len};
use super::{Envelope, Request, Response};
use crate::config::id::{JobId, tag};
use crate::job::member::Member;
use crate::{ConnectionKey, Fault, Lane, Ticket};

const NONCES: [Nonce; 2] = [[1; 16], [2; 16]];

fn id() -> JobId {
    JobId::derive(b"job", b"secret", None)
}

fn envelopes() -> Vec<Envelope> {
    let route = ConnectionKey {
        point_to_point: true,
        channel: 3,
        protocol: Protocol::Ll128,
    };
    let requests = [
        Request::Announce("[2001:db8::1]:20000".parse().ok()),
        Request::Connect(route, vec![7; 20]),
        Request::Inspect(Lane::between(1, 2), 300),
        Request::Fail(Fault::peer_lost(1, 2)),
    ];
    Vec::from(requests.map(|request| Envelope {
        from: 1,
        to: 2,
        request,
    }))
}

fn answers() -> Vec<Response> {
    let member = Member {
        process: 1,
        machine: 2,
        socket: 3,
        name: "node".into(),
        ipc: 7,
        interfaces: Vec::new(),
        is_labelled: false,
        address: "192.0.2.1:20000".parse().ok(),
        nics: Err("none".into()),
        gpu: None,
        location: Default::default(),
    };
    vec![
        Response::Yes,
        Response::Failed(Fault::peer_lost(1, 2)),
        Response::Absent(vec![1, 300]),
        Response::Memory(Ticket::default()),
        Response::Roster(vec![member; 2], vec![7; 9]),
    ]
}

fn hear(frame: &[u8]) -> Option<Envelope> {
    let heard = Session::hear(frame, NONCES[0], |name| {
        (name == id().name).then_some(id().secret)
    });
    heard.ok().map(|(.., envelope)| envelope)
}

fn session() -> Session {
    Session::ask(&id(), NONCES, &envelopes()[0]).0
}

#[test]
fn fuzz_frames_and_believe_only_those_that_are_unchanged() {
    let session = session();
    let requests = Vec::from_iter(
        envelopes()
            .iter()
            .map(|envelope| Session::ask(&id(), NONCES, envelope).1),
    );
    let answers = Vec::from_iter(answers().iter().map(|response| session.respond(response)));
    // The length is for the socket's reader.
    let is_among = |frames: &[Vec<u8>], frame: &[u8]| {
        frames.iter().any(|each| each.get(4..) == frame.get(4..))
    };
    fuzz::bytes(1000, &[&requests[..], &answers].concat(), |frame| {
        assert_eq!(hear(frame).is_some(), is_among(&requests, frame));
        assert_eq!(
            session.read_response(frame).is_ok(),
            is_among(&answers, frame)
        );
    });
}

#[test]
fn fuzz_bodies_under_a_genuine_tag() {
    let (id, session) = (id(), session());
    let signed = |kind: &[u8], body: &[u8]| {
        [
            &tag(id.secret, &[kind, NONCES.as_flattened(), body])[..],
            body,
        ]
        .concat()
    };
    let mut bodies = Vec::from_iter(
        envelopes()
            .iter()
            .map(|each| postcard::to_stdvec(each).unwrap()),
    );
    bodies.extend(
        answers()
            .iter()
            .map(|each| postcard::to_stdvec(each).unwrap()),
    );
    fuzz::bytes(1000, &bodies, |body| {
        let request = [
            &[0; 4][..],
            &id.name.to_le_bytes(),
            &NONCES[1],
            &signed(b"?", body),
        ]
        .concat();
        let response = [&[0; 4][..], &signed(b"!", body)].concat();
        assert_eq!(
            hear(&request).is_some(),
            postcard::from_bytes::<Envelope>(body).is_ok()
        );
        assert_eq!(
            session.read_response(&response).is_ok(),
            postcard::from_bytes::<Response>(body).is_ok()
        );
    });
}

#[test]
fn a_frame_beyond_its_limit_is_refused_by_its_first_four_bytes() {
    for (longest, stated) in [
        (LONGEST_REQUEST, 64_u32 << 10),
        (LONGEST_RESPONSE, 16 << 20),
    ] {
        let lens = [stated, stated + 1, u32::MAX].map(|len| frame_len(&len.to_le_bytes(), longest));
        assert_eq!(lens, [Some(4 + stated as usize), None, None]);
    }
}
