//! Passing on to the program the signals that are sent to `rdma-run`.

use std::ffi::{c_int, c_void};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::{mem, ptr};

use rustix::process::Pid;

/// Those that one process sends another to tell it something. A terminal stops both by itself.
fn forwarded() -> impl Iterator<Item = c_int> {
    use libc::*;
    [
        SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGCONT, SIGWINCH,
        SIGPWR,
    ]
    .into_iter()
    .chain(SIGRTMIN()..=SIGRTMAX())
}

static CHILD: AtomicI32 = AtomicI32::new(0);
static IS_RUNNING: AtomicBool = AtomicBool::new(false);
static IGNORED_PIPE: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores `SIGPIPE` before `main`, and resets it in a child, whatever it was.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_RUNTIME: extern "C" fn() = {
    extern "C" fn note_pipe() {
        // SAFETY: it installs no handler.
        let earlier = unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        IGNORED_PIPE.store(earlier == libc::SIG_IGN, Ordering::Relaxed);
    }
    note_pipe
};

/// Blocks the signals until there is a program to take them, so that an early one leaves no folder
/// behind. Early handlers would not do: the program must inherit what `nohup` ignores.
#[derive(Clone, Copy)]
pub struct Held {
    earlier_mask: libc::sigset_t,
    on_child: libc::sighandler_t,
}

impl Held {
    pub fn new() -> Self {
        // SAFETY: zeros are an empty set, and both sets outlive the calls.
        unsafe {
            let (mut held, mut earlier_mask) = (mem::zeroed(), mem::zeroed());
            for signal in forwarded() {
                libc::sigaddset(&mut held, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &held, &mut earlier_mask);
            // While it is ignored, the kernel throws the program's status away.
            let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Self { earlier_mask, on_child }
        }
    }

    pub fn release_in(self, command: &mut Command) {
        let release = move || {
            // SAFETY: a new process has no handlers, so this is one of the two constants.
            unsafe { libc::signal(libc::SIGCHLD, self.on_child) };
            if IGNORED_PIPE.load(Ordering::Relaxed) {
                // SAFETY: it installs no handler.
                unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
            }
            self.release();
            Ok(())
        };
        // SAFETY: the closure only makes system calls.
        unsafe { command.pre_exec(release) };
    }

    pub fn forward_to(self, child: Pid) {
        CHILD.store(child.as_raw_nonzero().get(), Ordering::Relaxed);
        for signal in forwarded() {
            // SAFETY: zeros are a valid action, and the handler has the type that the flags say.
            unsafe {
                let mut action: libc::sigaction = mem::zeroed();
                action.sa_sigaction = forward as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                libc::sigaction(signal, &action, ptr::null_mut());
            }
        }
        // Those that were held back are delivered before this returns.
        self.release();
        IS_RUNNING.store(true, Ordering::Relaxed);
    }

    fn release(self) {
        // SAFETY: the set outlives the call.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.earlier_mask, ptr::null_mut()) };
    }
}

extern "C" fn forward(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes the signal's description, and these calls are safe in a handler.
    unsafe {
        let is_to_group = (*info).si_code == libc::SI_KERNEL
            && match signal {
                libc::SIGINT | libc::SIGQUIT | libc::SIGWINCH => true,
                // A terminal that hangs up tells only the session's leader.
                libc::SIGHUP | libc::SIGCONT => libc::getsid(0) != libc::getpid(),
                _ => false,
            };
        // The child has had those already, unless they came before it.
        if !is_to_group || !IS_RUNNING.load(Ordering::Relaxed) {
            libc::kill(CHILD.load(Ordering::Relaxed), signal);
        }
    }
}
