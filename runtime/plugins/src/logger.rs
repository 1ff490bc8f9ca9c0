//! Passes the messages of plugins to Hocket's log.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::Once;

const WARNING: c_int = 2;
const INFO: c_int = 3;

pub type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);

unsafe extern "C" {
    fn hocket_set_plugin_sink(sink: unsafe extern "C" fn(c_int, *const c_char));
    fn hocket_plugin_logger(
        _: c_int,
        _: c_ulong,
        _: *const c_char,
        _: c_int,
        _: *const c_char,
        ...
    );
}

thread_local! {
    /// A plugin's functions return only a code, and say in a warning what has gone wrong.
    static FIRST_WARNING: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub fn logger() -> Logger {
    static READY: Once = Once::new();
    // SAFETY: no plugin has the logger yet.
    READY.call_once(|| unsafe { hocket_set_plugin_sink(sink) });
    hocket_plugin_logger
}

unsafe extern "C" fn sink(level: c_int, message: *const c_char) {
    // SAFETY: `logger.c` passes a string.
    let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
    match level {
        WARNING => {
            tracing::warn!("{message}");
            _ = FIRST_WARNING.try_with(|it| _ = it.borrow_mut().get_or_insert(message.into()));
        }
        INFO => tracing::info!("{message}"),
        _ => tracing::debug!("{message}"),
    }
}

/// Makes a call of a plugin's function. If that fails, returns its code and its first warning.
pub fn checked(function: &str, call: impl FnOnce() -> c_int) -> Result<(), String> {
    let warning = || FIRST_WARNING.try_with(RefCell::take).ok().flatten();
    warning();
    match (call(), warning()) {
        (0, _) => Ok(()),
        (code, None) => Err(format!("{function} returned {code}")),
        (code, Some(warning)) => Err(format!("{function} returned {code}: {warning}")),
    }
}
