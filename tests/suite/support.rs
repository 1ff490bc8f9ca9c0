//! Helpers that run collectives on the CPU or the GPU and check their results.

use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use hocket::{
    Algorithm, Backend, Buffer, Call, Communicator, Config, DataType, Error, Library, Protocol,
    Rank, Target, Tuning,
};
use hocket_engine::trial::Trial;
pub use hocket_engine::trial::buffers;
use hocket_testing::ignore;

pub const HOCKET: &str = env!("CARGO_BIN_EXE_hocket");

/// Makes two tests, `cpu::NAME` and `gpu::NAME`, from each function that takes a back end.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod cpu {$(
            #[test]
            fn $test() {
                super::$test(hocket::Backend::Cpu);
            }
        )*}
        mod gpu {$(
            #[test]
            fn $test() {
                crate::support::with_gpu(|| super::$test(hocket::Backend::Cuda));
            }
        )*}
    };
}
pub(crate) use on_both;

/// Runs a test that needs a GPU. The test is ignored if the machine has none.
pub fn with_gpu(test: impl FnOnce()) {
    if Backend::Auto.resolved() != Backend::Cuda {
        ignore("there is no GPU");
    }
    with_any_backend(test);
}

/// Runs a test that uses the GPU if there is one, and keeps other tests off the GPU meanwhile. All
/// blocks of a communicator's kernels must be resident at once, and another test's kernels could
/// prevent that.
pub fn with_any_backend(test: impl FnOnce()) {
    static GPU: Mutex<()> = Mutex::new(());
    let _turn = GPU.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    test();
}

pub fn config(backend: Backend, timeout: Duration) -> Config {
    let mut config = Config::default();
    (config.backend, config.timeout) = (backend, Some(timeout));
    config
}

/// Runs `work` on each rank of a new communicator, in one thread for each rank.
pub fn on_ranks<T: Send>(
    library: &Library,
    backend: Backend,
    ranks: u32,
    work: impl Fn(&mut Communicator) -> Result<T, Error> + Sync,
) -> Vec<T> {
    let communicators =
        library.communicators(ranks, &config(backend, Duration::from_secs(20))).unwrap();
    hocket::on_each_rank(communicators, work).unwrap()
}

fn built_in(is_typed: bool) -> impl Iterator<Item = Algorithm> {
    static ALL: LazyLock<Vec<(bool, Algorithm)>> = LazyLock::new(|| {
        Algorithm::built_in().map(|it| (it.is_typed(&Target::new(4)).unwrap(), it)).collect()
    });
    ALL.iter().filter(move |it| it.0 == is_typed).map(|it| it.1.clone())
}

/// The built-in algorithms that take every type and operator, and whose results are exact.
pub fn untyped_algorithms() -> impl Iterator<Item = Algorithm> {
    built_in(false)
}

fn is_routed(algorithm: &Algorithm) -> bool {
    algorithm.collective(&Target::new(4)).unwrap().is_routed()
}

/// The built-in algorithms that have types or formulas, and need no routing.
pub fn typed_algorithms() -> impl Iterator<Item = Algorithm> {
    built_in(true).filter(|it| !is_routed(it))
}

pub fn routed_algorithms() -> impl Iterator<Item = Algorithm> {
    built_in(true).filter(is_routed)
}

/// The protocols that the communicator's hardware can run.
pub fn protocols(communicator: &Communicator) -> &'static [Protocol] {
    match communicator.hardware().keeps_lines_whole {
        true => &[Protocol::Bulk, Protocol::Packets, Protocol::Lines],
        false => &[Protocol::Bulk, Protocol::Packets],
    }
}

pub fn forcing(protocol: Protocol) -> Tuning {
    let mut tuning = Tuning::default();
    tuning.protocol = Some(protocol);
    tuning
}

/// Describes the inputs and the expected outputs of a call of `algorithm` with `count` elements.
pub fn trial(
    algorithm: &Algorithm,
    ranks: u32,
    root: Rank,
    data_type: DataType,
    count: usize,
) -> Trial {
    let mut target = Target::new(ranks);
    target.root = root;
    Trial {
        count,
        seed: count as u64,
        ..Trial::new(algorithm.collective(&target).unwrap(), data_type, 0)
    }
}

/// Makes the call with the trial's inputs, and panics if any element of the output is wrong.
pub fn check(
    communicator: &mut Communicator,
    call: Call,
    trial: &Trial,
    buffers: &[Buffer; 2],
) -> Result<(), Error> {
    let rank = communicator.rank();
    let bench = trial.set_up(rank, buffers)?;
    let input = Some(bench.input).filter(|_| trial.collective.uses_input(rank));
    let output = Some(bench.output).filter(|_| trial.collective.uses_output(rank));
    bench.with_arguments(|it| {
        communicator.run_with(&trial.configure(call, rank), input, output, it)
    })?;
    assert_eq!(bench.wrong()?, 0, "wrong elements on rank {rank} of {call:?} in {trial:?}");
    Ok(())
}

pub fn filled<T: hocket::Element>(
    communicator: &Communicator,
    data: &[T],
) -> Result<hocket::Buffer, Error> {
    let buffer = communicator.allocate(T::TYPE, data.len())?;
    buffer.view().write(data).map(|()| buffer)
}

/// Runs `work` on each rank, and returns the error with which each communicator then fails.
pub fn failures(
    backend: Backend,
    ranks: u32,
    work: impl Fn(&mut Communicator) -> Result<(), Error> + Sync,
) -> Vec<String> {
    let config = config(backend, std::time::Duration::from_secs(20));
    let mut all = Library::new().communicators(ranks, &config).unwrap();
    let fail = |own: &mut Communicator| work(own).and_then(|()| own.synchronize()).unwrap_err();
    std::thread::scope(|scope| {
        let threads = all.iter_mut().map(|own| scope.spawn(|| fail(own))).collect::<Vec<_>>();
        threads.into_iter().map(|thread| thread.join().unwrap().to_string()).collect()
    })
}
