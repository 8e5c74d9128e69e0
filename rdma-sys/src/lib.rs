//! Raw libibverbs and librdmacm bindings.
