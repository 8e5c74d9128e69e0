//! Passing on to the program the signals that are sent to `rdma-run`.

use std::ffi::{c_int, c_void};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicI32, Ordering};
use std::{mem, ptr};

use rustix::process::Pid;

const FORWARDED: [c_int; 6] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

static CHILD: AtomicI32 = AtomicI32::new(0);

/// Blocks the signals until there is a program to take them, so that an early one leaves no folder
/// behind. Early handlers would not do: the program must inherit what `nohup` ignores.
#[derive(Clone, Copy)]
pub struct Held {
    earlier_mask: libc::sigset_t,
}

impl Held {
    pub fn new() -> Self {
        // SAFETY: zeros are an empty set, and both sets outlive the calls.
        unsafe {
            let (mut forwarded, mut earlier_mask) = (mem::zeroed(), mem::zeroed());
            for signal in FORWARDED {
                libc::sigaddset(&mut forwarded, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &forwarded, &mut earlier_mask);
            Self { earlier_mask }
        }
    }

    pub fn release_in(self, command: &mut Command) {
        let release = move || {
            self.release();
            Ok(())
        };
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(release) };
    }

    pub fn forward_to(self, child: Pid) {
        CHILD.store(child.as_raw_nonzero().get(), Ordering::Relaxed);
        for signal in FORWARDED {
            // SAFETY: zeros are a valid action, and the handler has the type that the flags say.
            unsafe {
                let mut action: libc::sigaction = mem::zeroed();
                action.sa_sigaction = forward as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
                libc::sigaction(signal, &action, ptr::null_mut());
            }
        }
        self.release();
    }

    fn release(self) {
        // SAFETY: the set outlives the call.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.earlier_mask, ptr::null_mut()) };
    }
}

extern "C" fn forward(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes the signal's description, and `kill` is safe in a handler.
    unsafe {
        // The terminal's signals have reached the child already.
        if (*info).si_code != libc::SI_KERNEL {
            libc::kill(CHILD.load(Ordering::Relaxed), signal);
        }
    }
}
