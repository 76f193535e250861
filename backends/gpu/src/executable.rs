//! Linked commands, which are enqueued one by one at first and later replayed as graphs.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use einsmith_core::backend::{Executable, Step};
use einsmith_ir::Result;
use einsmith_ir::program::Bindings;

use crate::context::GpuContext;
use crate::driver::Driver;
use crate::fork;
use crate::linked_command::LinkedCommand;
use crate::replay::{Replay, is_graph_profitable};

/// From this launch on, an executable is replayed as graphs.
const HOT_LAUNCH_COUNT: usize = 3;

pub(crate) struct GpuExecutable<D: Driver> {
    commands: Vec<LinkedCommand<D>>,
    /// If graphs could be profitable: the number of launches so far, and the graphs once they
    /// exist.
    replay: Option<(AtomicUsize, OnceLock<Replay<D>>)>,
    /// Declared last, so that the driver outlives what was made with it.
    context: Arc<GpuContext<D>>,
}

impl<D: Driver> GpuExecutable<D> {
    pub fn new(context: &Arc<GpuContext<D>>, steps: &Arc<[Step]>) -> Result<Self> {
        let commands = LinkedCommand::link_steps(context, steps)?;
        let replay = is_graph_profitable(commands.iter()).then(Default::default);
        Ok(Self { commands, replay, context: context.clone() })
    }
}

impl<D: Driver> Executable for GpuExecutable<D> {
    unsafe fn launch(&self, bindings: &Bindings<'_>) -> Result<()> {
        fork::check_process()?;
        let (context, commands) = (&*self.context, &self.commands);
        // SAFETY: the caller's precondition covers every command, and the replay is made of them.
        // `with_stream` makes the device current once for the whole launch.
        context.driver.with_stream(|_| unsafe {
            match &self.replay {
                Some((launch_count, replay))
                    if launch_count.fetch_add(1, Ordering::Relaxed) + 1 >= HOT_LAUNCH_COUNT
                        && (replay.get().is_some() || context.reserve_graph_headroom()) =>
                {
                    let replay =
                        replay.get_or_init(|| Replay::new(&context.driver, commands, bindings));
                    replay.launch(context, commands, bindings)
                }
                _ => commands.iter().try_for_each(|command| command.enqueue(context, bindings)),
            }
        })
    }
}
