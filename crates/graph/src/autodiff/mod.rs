//! Derivatives other than the backward pass: gradients as nodes, Jacobians and curvature.

mod curvature;
mod jacobian;
mod symbolic;
