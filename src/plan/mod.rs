//! Pure decisions: values in, values out, no I/O and no clock.

pub mod affinity;
pub mod disk;
pub mod in_tree;
pub mod parameters;
pub mod quantity;
pub mod secrets;
pub mod source;
pub mod syntax;
pub mod topology;

#[cfg(test)]
mod tests;
