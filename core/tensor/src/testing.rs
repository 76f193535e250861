//! Extension traits with which tests reach every kernel. They are not part of the stable API.
//!
//! The installed `einsmith selftest` and `einsmith bench` call them, so they are not `#[cfg(test)]`.

use einsmith_ir::{DType, Element, Result, Scalar};
use num_traits::Zero;

use crate::api::assign::TensorMut;
use crate::api::expr::Expr;
use crate::api::options::PlanOptions;
use crate::api::plan::Plan;
use crate::runtime::device::Device;

/// The test methods of [`PlanOptions`].
pub trait PlanOptionsTesting {
    /// Runs each step on its schedule with this `index`, modulo [`PlanTesting::schedules`].
    fn force_schedule(self, index: usize) -> Self;
}

impl PlanOptionsTesting for PlanOptions {
    fn force_schedule(mut self, index: usize) -> Self {
        self.schedule = Some(index);
        self
    }
}

/// The test methods of [`Plan`].
pub trait PlanTesting {
    /// The number of forced schedules that fuse no contractions, and the number that fuse some.
    ///
    /// The former have the lower indices. Each count is the maximum over the steps.
    fn count_schedules_by_fusion(&self) -> [usize; 2];

    /// The number of indices for [`PlanOptionsTesting::force_schedule`].
    fn schedules(&self) -> usize {
        self.count_schedules_by_fusion().iter().sum()
    }
}

impl<T: Element> PlanTesting for Plan<T> {
    fn count_schedules_by_fusion(&self) -> [usize; 2] {
        let compiler = self.spec.settings.create_compiler();
        let variants = compiler.lower_forced_variants(&self.spec.compiled.graph);
        variants.map_or([1, 0], |variants| variants.map(|(_, count)| count))
    }
}

/// The test methods of [`Device`].
pub trait DeviceTesting {
    /// The kernel families that this device has for `dtype`.
    fn kernel_families(&self, dtype: DType) -> Vec<&'static str>;
}

impl DeviceTesting for Device {
    fn kernel_families(&self, dtype: DType) -> Vec<&'static str> {
        self.backend().list_kernel_families(dtype)
    }
}

/// The test methods of [`TensorMut`].
pub trait TensorMutTesting<T: Element> {
    /// A plan whose kernels are those of `self.accumulate(beta, value)`. Nothing is written.
    ///
    /// Run it with `self.accumulate(beta, plan.bind(operands))`, scaled if `value` was.
    fn plan_accumulate<'a>(
        &self,
        beta: T::Accumulator,
        value: impl Into<Expr<'a, T>>,
        options: PlanOptions,
    ) -> Result<Plan<T>>;
}

impl<T: Element> TensorMutTesting<T> for TensorMut<'_, T> {
    fn plan_accumulate<'a>(
        &self,
        beta: T::Accumulator,
        value: impl Into<Expr<'a, T>>,
        options: PlanOptions,
    ) -> Result<Plan<T>> {
        let (postfix, view) = (value.into().postfix, self.view());
        let beta = (postfix.is_product() && !beta.is_zero()).then(|| Scalar::new(beta));
        let (postfix, target) = postfix.with_target(&view, beta);
        Plan::compile(&postfix, Some(target), 0, &options)
    }
}
