//! A thread's group of tasks, and the threads that the tasks run on when the group ends.
//!
//! One thread of the program may act for several ranks. So a step that can wait for a peer runs on
//! a separate thread for each communicator. Queueing calls on a GPU waits for no peer, and needs no
//! extra thread.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use hocket_runtime::interop::{Caller, OnMiss};
use smallvec::SmallVec;

use crate::batch::Batch;
use crate::comm::Comm;
use crate::failure::{Code, Failure, Outcome, misuse};
use crate::task::{SetUp, Task};

/// The first batch is stored inline, so that a group of one task needs no heap allocation.
type Batches = SmallVec<[Batch; 1]>;

#[derive(Default)]
struct Group {
    depth: u32,
    /// One batch for each communicator, in the order of the communicators' first tasks.
    batches: Batches,
    /// The first failure of a call in the group. If any call is refused, no task of the group runs.
    refusal: Option<Failure>,
}

thread_local! {
    /// The group has no destructor, so that a program's own destructors can still make calls.
    static GROUP: RefCell<ManuallyDrop<Group>> = RefCell::default();
    /// The position of the latest task that was not the first of its batch.
    static LATEST_POSITION: Cell<usize> = const { Cell::new(0) };
}

pub fn start() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

pub fn is_open() -> bool {
    GROUP.with_borrow(|group| group.depth > 0)
}

pub fn add(comm: Arc<Comm>, task: Task) {
    GROUP.with_borrow_mut(|group| {
        match group.batches.iter_mut().find(|batch| Arc::ptr_eq(&batch.comm, &comm)) {
            Some(batch) => {
                // Tasks are large, and a program's next group is usually as long as its last.
                if batch.tasks.len() == 1 {
                    batch.tasks.reserve_exact(LATEST_POSITION.get());
                }
                LATEST_POSITION.set(batch.tasks.len());
                batch.tasks.push(task);
            }
            None => group.batches.push(Batch::new(comm, task)),
        }
    });
}

/// Runs the body of a function that [`add`]s tasks. If no group is open, the tasks form a group of
/// their own, and run at once.
pub fn member(body: impl FnOnce() -> Outcome) -> Outcome<Code> {
    start();
    let outcome = crate::failure::without_panics(body);
    if let Err(failure) = &outcome {
        GROUP.with_borrow_mut(|group| _ = group.refusal.get_or_insert_with(|| failure.clone()));
    }
    let ended = end();
    outcome.and(ended)
}

pub fn end() -> Outcome<Code> {
    Ok(end_with(run)?.unwrap_or(Code::Success))
}

/// Closes one level of the thread's group. If that was the outermost level, this passes the group's
/// batches to `finish` and returns the result.
pub fn end_with<T>(finish: impl FnOnce(&mut Batches) -> Outcome<T>) -> Outcome<Option<T>> {
    let outermost = GROUP.with_borrow_mut(|group| {
        let Some(depth) = group.depth.checked_sub(1) else { return misuse("no group is open") };
        group.depth = depth;
        Ok((depth == 0).then(|| std::mem::take(&mut **group)))
    })?;
    let Some(Group { mut batches, refusal, .. }) = outermost else { return Ok(None) };
    let _context = Caller::note();
    let outcome = refusal.map_or_else(|| finish(&mut batches), Err);
    // The batches may hold the last reference to a communicator, and dropping a communicator
    // changes the current CUDA context. So drop the batches before the caller's context is
    // restored.
    drop(batches);
    outcome.map(Some)
}

fn run(batches: &mut Batches) -> Outcome<Code> {
    let must_not_wait = |batch: &Batch| {
        // After these tasks the program has no handle with which to ask whether they have ended.
        let is_last = |task: &SetUp| matches!(task, SetUp::Destroy | SetUp::Abort);
        !batch.comm.settings.is_blocking && !batch.set_ups().any(is_last)
    };
    if !batches.iter().any(must_not_wait)
        || batches.iter().any(Batch::is_tied_to_thread)
        || prepare_without_waiting(batches)?
    {
        return finish(batches).map(|()| Code::Success);
    }

    let mut batches = std::mem::take(batches);
    let children = batches.iter().flat_map(Batch::set_ups).filter_map(SetUp::child);
    let comms: Vec<_> = batches.iter().map(|batch| &batch.comm).chain(children).cloned().collect();
    let marks: Vec<_> = comms.iter().map(Comm::in_progress).collect();
    let work = move || {
        if let Err(failure) = finish(&mut batches) {
            comms.iter().for_each(|comm| comm.note(&failure));
        }
        drop(marks);
    };
    thread().spawn(work).map(|_| Code::InProgress).map_err(no_thread)
}

/// Returns whether the batches can now be launched without waiting for a peer or for the compiler.
fn prepare_without_waiting(batches: &mut [Batch]) -> Outcome<bool> {
    if batches.iter().any(|batch| batch.has_set_ups() || batch.launch_may_wait()) {
        return Ok(false);
    }
    batches.iter_mut().try_fold(true, |all, batch| Ok(all && batch.prepare(OnMiss::Return)?))
}

fn finish(batches: &mut [Batch]) -> Outcome {
    let are_several = batches.len() > 1;
    if batches.iter().any(Batch::has_set_ups) {
        for_each(batches, are_several, Batch::set_up)?;
    }
    for_each(batches, false, |batch| batch.prepare(OnMiss::Compile).map(drop))?;
    let needs_threads = are_several
        && batches.iter().any(Batch::launch_may_wait)
        && !batches.iter().any(Batch::is_tied_to_thread);
    for_each(batches, needs_threads, Batch::launch)
}

fn for_each(batches: &mut [Batch], in_parallel: bool, work: fn(&mut Batch) -> Outcome) -> Outcome {
    if !in_parallel {
        return batches.iter_mut().try_for_each(work);
    }
    std::thread::scope(|scope| {
        let start = |batch| thread().spawn_scoped(scope, move || work(batch)).map_err(no_thread);
        let threads: Vec<_> = batches.iter_mut().map(start).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread?.join().expect("a batch catches its panics"))
    })
}

fn thread() -> std::thread::Builder {
    // The thread may run the compiler, so its stack is as large as that of a main thread.
    std::thread::Builder::new().name("hocket-nccl".into()).stack_size(8 << 20)
}

fn no_thread(error: std::io::Error) -> Failure {
    Failure { code: Code::SystemError, cause: format!("cannot start a thread: {error}") }
}
