//! `gradcheck` rejects wrong gradients, names the node that is wrong, and accepts correct ones.

#[path = "../support/arrays.rs"]
mod arrays;
mod closure_node;
mod defects;
mod false_alarms;
mod planted;
mod pytorch_rule;
mod reports;
