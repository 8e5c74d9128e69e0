//! A `tracing` subscriber that keeps each thread's events apart.

use std::cell::RefCell;
use std::fmt::{Debug, Write};
use std::sync::Once;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

type Sink = Box<dyn FnMut(String)>;

thread_local!(static SINK: RefCell<Option<Sink>> = const { RefCell::new(None) });

/// Gives this thread's later events of the `rdma` crate to `sink`, as `LEVEL target name=value ...`.
pub fn trace_to(sink: impl FnMut(String) + 'static) {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| tracing::subscriber::set_global_default(Recorder).unwrap());
    SINK.set(Some(Box::new(sink)));
}

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.target().starts_with("rdma::")
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = format!("{} {}", event.metadata().level(), event.metadata().target());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap()
        });
        let _thread_is_ending = SINK.try_with(|sink| sink.borrow_mut().as_mut().map(|it| it(line)));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
