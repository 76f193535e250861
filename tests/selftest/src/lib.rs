//! Checks of a device against exact results.
//!
//! [`check_conformance`] covers the notation, on small cases with NumPy's results.
//! [`check_schedules`] forces each kernel on shapes of several tiles. [`check_networks`] covers
//! random networks, fused and unfused; [`check_accuracy`] the rounding of f32 products;
//! [`check_convolutions`] convolution settings and algorithms; [`check_expressions`] elementwise
//! expressions and reductions; and [`check_numerics`] their error bounds. All run their checks in
//! parallel.
//!
//! [`check_factorisations`] covers QR, SVD and `eigh`.

mod accuracy;
mod conformance;
mod contractions;
mod convolutions;
mod epilogues;
mod expressions;
mod extended;
mod factorisations;
mod functions;
mod layout;
mod networks;
mod numerics;
mod reference;
mod report;
mod sample;
mod schedules;
mod selection;
mod tolerance;

pub use accuracy::check_accuracy;
pub use conformance::{Case, built_in_cases, check_conformance, parse_cases};
pub use contractions::contractions;
pub use convolutions::check_convolutions;
pub use expressions::{check_expressions, check_sampled_expressions};
pub use factorisations::check_factorisations;
pub use networks::check_networks;
pub use numerics::check_numerics;
pub use report::{Failure, Report};
pub use sample::check_sampled_schedules;
pub use schedules::check_schedules;
pub use selection::Selection;
