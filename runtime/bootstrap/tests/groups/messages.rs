//! The operations of a group, tested on both local and joined ranks that are threads.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc;

use hocket_bootstrap::{Attempt, Error};

use super::*;

#[test]
fn groups_of_any_size_gather() {
    for groups in [1, 2, 3, 12].into_iter().flat_map(|ranks| both(ranks, LONG)) {
        assert!(groups.iter().all(|it| it.id() == groups[0].id() && it.address().is_loopback()));
        assert_eq!(groups[0].member(Rank(0)), groups[0].member(Rank::at(groups.len() - 1)));
        each(groups, |group| (0..3).for_each(|_| assert_gathers(&group)));
    }
}

#[test]
fn a_thousand_local_ranks_gather_and_split() {
    each(Group::local(1024, &options(LONG)), |group| {
        assert_gathers(&group);
        assert_gathers(&group.split(Some(group.rank().0 % 3), 0).unwrap().unwrap());
    });
}

#[test]
fn more_ranks_join_than_a_listener_keeps_waiting() {
    if rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum < Some(8192) {
        ignore("it needs 8192 open files");
    }
    each(joined(300, LONG), |group| assert_gathers(&group));
}

#[test]
fn ranks_listen_on_the_interface_of_the_rendezvous() {
    let Ok(id) = UniqueId::reachable(None) else {
        ignore("no interface leads to other hosts");
    };
    each(0..3, |rank| {
        let group = Group::join(id, Rank(rank), 3, &options(LONG)).unwrap();
        assert!(!group.address().is_loopback());
        assert_gathers(&group);
    });
}

#[test]
fn messages_keep_their_order_and_outlive_their_sender() {
    for mut groups in both(7, LONG) {
        let (sender, large) = (groups.remove(6), "x".repeat(8 << 20));
        (0..100).for_each(|count| sender.send(Rank(3), count % 2, &count).unwrap());
        sender.send(Rank(3), 2, &large).unwrap();
        drop(sender);
        assert!(groups[3].receive::<String>(Rank(6), 2).unwrap() == large);
        for count in (1..100).step_by(2).chain((0..100).step_by(2)) {
            assert_eq!(groups[3].receive(Rank(6), count % 2), Ok(count));
        }
        for group in &groups {
            assert_eq!(error(group.receive::<u8>(Rank(6), 0)), "rank 6 has left");
            assert_eq!(group.failure(), None);
        }
        assert_eq!(groups[4].lost(), [Rank(6)]);
        each(&groups, |group| assert_eq!(error(group.allgather("x", &())), "rank 6 has left"));
    }
}

#[test]
fn bad_requests_are_refused_and_break_nothing() {
    for groups in both(1, LONG) {
        let group = &groups[0];
        assert_eq!(error(group.send(Rank(1), 0, &())), "there is no rank 1 in a group of 1");
        assert!(matches!(group.send(Rank(0), 0, &"x".repeat(65 << 20)), Err(Error::Usage(_))));
        group.send(Rank(0), 0, &(1u8, 2u8)).unwrap();
        assert_eq!(error(group.receive::<u8>(Rank(0), 0)), "what rank 0 sent is not a u8");
        assert_eq!(error(group.shrink(&[Rank(0)])), "rank 0 cannot make a group without itself");
        assert_gathers(group);
    }
}

#[test]
fn a_mismatch_names_both_ranks_on_all() {
    for groups in both(12, LONG) {
        each(groups, |group| {
            let purpose = if group.rank() == Rank(9) { "sing" } else { "dance" };
            let why = "the ranks disagree: rank 4 wants to dance, but rank 9 wants to sing";
            assert_eq!(error(group.allgather(purpose, &())), why);
        });
    }
}

#[test]
fn a_timeout_names_the_absent_rank_on_all() {
    each([0, 1, 9], |absent| {
        each(both(12, SHORT * 2), |mut groups| {
            let _absent = groups.remove(absent);
            each(groups, |group| {
                // The ranks near the root run out of time first.
                std::thread::sleep(SHORT / 50 * group.rank().0);
                let why = format!("waited 2s for rank {absent} to dance");
                assert_eq!(error(group.allgather("dance", &())), why);
            });
        });
    });
}

#[test]
fn timeouts_are_paused_only_while_the_pause_lasts() {
    each(both(7, SHORT), |groups| {
        each(&groups, |group| {
            if group.rank() == Rank(6) {
                group.pausing_timeouts(|| std::thread::sleep(SHORT * 3));
            }
            assert_gathers(group);
        });
        let why = "waited 1s for rank 6 to send a message";
        assert_eq!(error(groups[3].receive::<u8>(Rank(6), 0)), why);
        assert_eq!(eventually(|| groups[5].failure()), why);
    });
}

#[test]
fn a_failure_goes_round_ranks_that_have_left() {
    for mut groups in both(15, LONG) {
        groups.drain(..3);
        let (heard, causes) = mpsc::channel();
        let listen = |group: &Group| {
            let heard = heard.clone();
            group.on_failure(move |why| heard.send(why.to_owned()).unwrap());
        };
        groups.iter().for_each(listen);
        groups[5].fail("first".into());
        groups.remove(5).fail("second".into());
        (0..12).for_each(|_| assert_eq!(causes.recv_timeout(LONG).unwrap(), "first"));
        listen(&groups[0]);
        assert_eq!(causes.try_iter().collect::<Vec<_>>(), ["first"]);
    }
}

#[test]
fn streams_and_descriptors_need_not_be_awaited() {
    for mut groups in both(4, LONG) {
        let (sender, (reader, mut writer)) = (groups.remove(3), std::io::pipe().unwrap());
        for word in ["one", "two"] {
            sender.dial(Rank(2), 5).unwrap().write_all(word.as_bytes()).unwrap();
        }
        sender.send_descriptor(Rank(2), 5, reader.as_fd()).unwrap();
        drop((sender, reader));
        for word in ["one", "two"] {
            let stream = groups[2].answer(Rank(3), 5).unwrap();
            assert_eq!(std::io::read_to_string(stream).unwrap(), word);
        }
        let mut reader = std::fs::File::from(groups[2].receive_descriptor(Rank(3), 5).unwrap());
        let mut word = [0; 4];
        writer.write_all(b"pipe").and_then(|()| reader.read_exact(&mut word)).unwrap();
        assert_eq!(&word, b"pipe");
    }
}

#[test]
fn split_groups_are_ordered_by_key_and_fail_apart() {
    for groups in both(7, LONG) {
        let parts = each(&groups, |group| {
            let rank = group.rank().0;
            group.split((rank < 6).then_some(rank % 2), -i64::from(rank)).unwrap()
        });
        assert!(parts[6].is_none());
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        assert!(parts.iter().map(|part| part.rank().0).eq([2, 2, 1, 1, 0, 0]));
        assert_eq!(parts.iter().chain(&groups).map(Group::id).collect::<HashSet<_>>().len(), 3);
        parts[0].fail("even".into());
        assert_eq!(eventually(|| parts[4].failure()), "even");
        each(groups, |group| assert_gathers(&group));
        each(parts.iter().skip(1).step_by(2), assert_gathers);
    }
}

#[test]
fn survivors_with_different_lists_get_an_error() {
    for groups in both(8, LONG) {
        each(&groups[..7], |group| {
            let without =
                if group.rank() == Rank(5) { &[Rank(1), Rank(7)][..] } else { &[Rank(7)] };
            let why = error(group.shrink(without));
            assert!(why.contains("rank 5 wants to go on without [1, 7]"), "{why}");
        });
    }
}

#[test]
fn a_bad_join_is_explained_to_all() {
    let check = |claims: &[(u32, u32)], timeout, expected: &str| {
        let id = UniqueId::local().unwrap();
        each(claims.iter().zip(0..), |(&(rank, ranks), place)| {
            std::thread::sleep(SHORT / 10 * place);
            let why = error(Group::join(id, Rank(rank), ranks, &options(timeout)));
            assert!(why.contains(expected), "{why}");
        });
    };
    check(&[(1, 3), (1, 3), (0, 3)], LONG, "two ranks both claim to be rank 1");
    check(&[(0, 3), (1, 2), (2, 3)], LONG, "expects");
    check(&[(0, 4), (2, 4)], SHORT, "waited 1s for ranks 1, 3 to join");
}

#[test]
fn an_id_survives_text_and_keeps_its_secret() {
    let id = UniqueId::reachable(Some("lo")).unwrap();
    assert_eq!(id.to_string().parse(), Ok(id));
    assert!(format!("{id:?}").starts_with("UniqueId { address: 127.0.0.1:"));
    assert!(format!("{id:?}").len() < 48);
    let mut bytes = id.to_bytes();
    bytes[7] += 1;
    assert!(error(UniqueId::from_bytes(&bytes)).contains("use one release"));
    assert_eq!(error(UniqueId::from_bytes(&[0; 128])), "the id's maker is not Hocket");
    assert_eq!(error("12".parse::<UniqueId>()), "an id is 256 hex digits");
    assert!(error(UniqueId::reachable(Some("no-such"))).contains("name one of"));
    Group::join(id, Rank(0), 1, &options(LONG)).unwrap();
}

#[test]
fn several_ids_form_one_group() {
    for (ranks, count) in [(1, 1), (7, 2), (7, 7), (20, 3)] {
        let mut ids: Vec<_> = (0..count).map(|_| UniqueId::local().unwrap()).collect();
        ids.extend((count < ranks).then_some(ids[0]));
        let groups = each(0..ranks, |rank| {
            Attempt::default().join_by_many(&ids, Rank(rank), ranks, &options(LONG)).unwrap()
        });
        let gathered = each(&groups, |group| group.allgather("test", &(group.rank().0 / 3)));
        let expected: Vec<_> = (0..ranks).map(|rank| rank / 3).collect();
        assert!(gathered.into_iter().all(|it| it.unwrap() == expected));
        assert!(groups.iter().all(|group| group.id() == groups[0].id()));
    }
}

#[test]
fn a_rank_that_is_missing_at_one_of_several_ids_fails_all() {
    let ids = [(); 3].map(|()| UniqueId::local().unwrap());
    let join = |rank| Attempt::default().join_by_many(&ids, Rank(rank), 12, &options(SHORT));
    let errors = each(0..11, |rank| error(join(rank)));
    assert!(errors.iter().any(|it| it.contains("for rank 11 to join")), "{errors:?}");
}
