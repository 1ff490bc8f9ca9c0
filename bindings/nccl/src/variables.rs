//! Reads variables from the environment and from `nccl.conf`, in the same way as NCCL.
//!
//! NCCL accepts almost any text as a number, and ignores values that it cannot use. Job scripts
//! rely on this behaviour, so an unusable value causes a warning and not an error.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

use hocket_files::Limit;
use itertools::{Itertools, chain};

use crate::failure::lock;

/// The NCCL variables that have an effect in Hocket, without the prefix `NCCL_`.
const OBEYED: &str = "ALGO CGA_CLUSTER_SIZE COMM_BLOCKING COMM_ID CONF_FILE CTA_POLICY DEBUG \
    DEBUG_FILE GRAPH_MIXING_SUPPORT IB_ADDR_FAMILY IB_ADDR_RANGE IB_DISABLE IB_GID_INDEX IB_HCA \
    IB_PCI_RELAXED_ORDERING IB_PKEY IB_PKEY_VALUE IB_QPS_PER_CONNECTION IB_RETRY_CNT \
    IB_ROCE_VERSION_NUM IB_SL IB_TC IB_TIMEOUT MAX_CTAS MIN_CTAS MNNVL_ENABLE NET NET_GDR_LEVEL \
    NET_PLUGIN NUM_RMA_CTX NVLS_ENABLE P2P_DISABLE P2P_LEVEL PROFILER_PLUGIN RAS_ADDR RAS_ENABLE \
    RMA_PLUGIN SHM_DISABLE SOCKET_FAMILY SOCKET_IFNAME SOCKET_RETRY_CNT SOCKET_RETRY_SLEEP_MSEC \
    TOPO_FILE WIN_ENABLE";

const FILE_LIMIT: Limit = Limit { of: "a file of settings", mebibytes: 1 };

/// Reads the configuration files on first use, and holds a message for each file that could not be
/// read. As in NCCL, the files' variables are added to the process's environment, because sites
/// also put libfabric's variables in these files.
static FILES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let path = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let named = path("NCCL_CONF_FILE");
    let own = named.clone().or_else(|| Some(path("HOME")?.join(".nccl.conf")));
    let failure = |file: PathBuf| {
        let error = export(&file).err()?;
        let is_missed = error.kind() != ErrorKind::NotFound || Some(&file) == named.as_ref();
        is_missed.then(|| format!("cannot read {}: {error}", file.display()))
    };
    chain(own, ["/etc/nccl.conf".into()]).filter_map(failure).collect()
});

/// Sets each variable that the file defines, unless the variable is already set.
fn export(file: &Path) -> std::io::Result<()> {
    for line in FILE_LIMIT.read(file)?.split(|&byte| byte == b'\n') {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let fields = line.splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        if let Some((name, value)) = fields.collect_tuple()
            && !(name.is_empty() || line.starts_with(b"#") || line.contains(&0))
            && std::env::var_os(name).is_none()
        {
            // SAFETY: Rust serialises its own uses of the environment. The program's other threads
            // run the same risk as with NCCL, which also sets these variables.
            unsafe { std::env::set_var(name, value) };
        }
    }
    Ok(())
}

fn is_ignored(name: &str) -> bool {
    let is_obeyed = |rest| OBEYED.split(' ').contains(&rest);
    // A file's line such as `export NCCL_DEBUG=INFO` sets a variable with a space in its name.
    name.strip_prefix("NCCL_").map_or(name.contains(" NCCL_"), |rest| !is_obeyed(rest))
}

/// The value of a variable. An empty variable counts as not set.
pub fn text(name: &str) -> Option<String> {
    debug_assert!(!is_ignored(name), "{name} is missing from OBEYED");
    LazyLock::force(&FILES);
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// Parses a variable with `read`. If `read` returns `None`, this logs a warning, and the variable
/// counts as not set.
pub fn parsed<T>(name: &str, read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let text = text(name)?;
    read(&text).or_else(|| {
        warn_once(format!("{name} is passed over, as Hocket has no use for `{text}`"));
        None
    })
}

/// Like [`parsed`], for a variable that holds a number. A negative number counts as not set and
/// causes no warning, because it is a common way to ask for the default.
pub fn number<T>(name: &str, read: impl FnOnce(u64) -> Option<T>) -> Option<T> {
    let read = |text: &str| match u64::try_from(integer(name, text)?) {
        Ok(number) => read(number).map(Some),
        Err(_) => Some(None),
    };
    parsed(name, read).flatten()
}

/// Reads a variable for which any number other than zero means true.
pub fn flag(name: &str) -> Option<bool> {
    parsed(name, |text| Some(integer(name, text)? != 0))
}

/// Reads a variable that has to be 0 or 1.
pub fn bit(name: &str) -> Option<bool> {
    number(name, |number| (number <= 1).then_some(number == 1))
}

/// Parses the start of `text` as C's `strtoll` does, so text that starts with no digits gives 0.
/// Returns `None` if the number overflows.
fn integer(name: &str, text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', digit, ..] if digit.is_ascii_hexdigit() => (16, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    let (digits, rest) =
        digits.split_at(digits.find(|it: char| !it.is_digit(radix)).unwrap_or(digits.len()));
    let size = if digits.is_empty() { 0 } else { i64::from_str_radix(digits, radix).ok()? };
    let number = if text.starts_with('-') { -size } else { size };
    if digits.is_empty() || !rest.is_empty() {
        warn_once(format!("{name} is `{text}`, which counts as {number}, as it does for NCCL"));
    }
    Some(number)
}

/// Logs the NCCL variables that are set but have no effect, and the files that could not be read.
pub fn report_unused() {
    FILES.iter().cloned().for_each(warn_once);
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let ignored = names.filter(|name| is_ignored(name)).sorted().join(", ");
    if !ignored.is_empty() && is_new(&ignored) {
        tracing::info!("these variables are set, and Hocket ignores them: {ignored}");
    }
}

fn warn_once(message: String) {
    if is_new(&message) {
        tracing::warn!("{message}");
    }
}

/// Returns true only the first time that it is given a message. Each communicator reads the
/// variables again, and would otherwise repeat the same messages.
fn is_new(message: &str) -> bool {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    lock(&LOGGED).insert(message.into())
}
