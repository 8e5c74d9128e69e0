//! Ctrl-C. The first one asks the test to stop and report; a second ends the process at once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static RAISED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Interrupted {
    #[error("interrupted")]
    Here,
    #[error("the peer was interrupted")]
    There,
}

pub fn install() -> std::io::Result<()> {
    flag::register_conditional_default(SIGINT, Arc::clone(&RAISED))?;
    for signal in [SIGINT, SIGTERM] {
        flag::register(signal, Arc::clone(&RAISED))?;
    }
    Ok(())
}

pub fn check() -> Result<(), Interrupted> {
    if RAISED.load(Ordering::Relaxed) { Err(Interrupted::Here) } else { Ok(()) }
}
