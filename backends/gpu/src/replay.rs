//! Running a program's launches as graphs: one call for many, with independent ones concurrent.
//!
//! A library call cannot be given other addresses once it is in a graph, so it stays outside. Each
//! launch moves ahead of every call that it does not wait for, which leaves few and wide graphs.

use std::collections::HashMap;

use einsmith_core::backend::Address;
use einsmith_core::{Result, Scalar};
use einsmith_ir::hazards::find_dependencies;
use einsmith_ir::program::Bindings;
use einsmith_kernels::MAX_ARGUMENT_BYTES;
use itertools::Itertools;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::algorithm::Algorithm;
use crate::command::CommandKind;
use crate::context::GpuContext;
use crate::driver::{Driver, Graph, Node};
use crate::edges::{limit_width, remove_transitive_edges};
use crate::linked_command::LinkedCommand;

/// A longer launch hides the cost of enqueueing the next one, and fills the device by itself.
const SHORT_SECONDS: f64 = 10e-6;

/// With fewer short launches than this, a graph costs more than it saves.
const MIN_SHORT_LAUNCHES: usize = 2;

/// Longer sequences are split, because the time to prune a graph's edges is quadratic.
const MAX_NODES: usize = 4096;

/// A program's commands, regrouped.
pub(crate) struct Replay<D: Driver> {
    batches: Vec<Batch<D>>,
}

struct Batch<D: Driver> {
    /// Indices of commands, in an order in which they may run.
    members: Vec<usize>,
    /// One thread at a time updates its addresses and launches it.
    graph: Option<Mutex<RecordedGraph<D>>>,
}

struct RecordedGraph<D: Driver> {
    graph: Box<dyn Graph<D>>,
    /// What each node holds now.
    bound: Vec<BoundArguments>,
}

/// The part of a launch's arguments that changes between runs.
#[derive(PartialEq)]
struct BoundArguments {
    addresses: SmallVec<Address, 4>,
    factors: Option<[Scalar; 2]>,
}

impl BoundArguments {
    fn new<D: Driver>(command: &LinkedCommand<D>, bindings: &Bindings<'_>) -> Self {
        let buffers = command.command().as_launch().into_iter().flat_map(|launch| &launch.buffers);
        let addresses = buffers.map(|&buffer| command.resolve_buffer(buffer, bindings)).collect();
        let has_factors =
            command.instruction().op.store().is_some_and(|store| store.scale || store.accumulate);
        Self { addresses, factors: has_factors.then(|| command.resolve_factors(bindings)) }
    }
}

impl<D: Driver> Replay<D> {
    /// # Safety
    /// `bindings` are valid for `commands`, as for [`Self::launch`].
    pub unsafe fn new(driver: &D, commands: &[LinkedCommand<D>], bindings: &Bindings<'_>) -> Self {
        let dependencies = find_command_dependencies(commands);
        // Twice the most calls that a command waits for in a row, and one more if it is a call.
        let mut ranks: Vec<usize> = Vec::with_capacity(commands.len());
        for (command, dependencies) in commands.iter().zip(&dependencies) {
            let earliest = dependencies.iter().map(|&other| ranks[other].next_multiple_of(2)).max();
            ranks.push(earliest.unwrap_or(0) + usize::from(command.function.is_none()));
        }
        let order = (0..commands.len()).sorted_by_key(|&index| ranks[index]).collect_vec();
        let groups = order.chunk_by(|&a, &b| ranks[a] == ranks[b]);
        let batches = groups.flat_map(|group| group.chunks(MAX_NODES)).map(|members| {
            let is_profitable = is_graph_profitable(members.iter().map(|&index| &commands[index]));
            // SAFETY: the caller guarantees the bindings.
            let graph = is_profitable.then(|| unsafe {
                record_graph(driver, commands, members, &dependencies, bindings)
            });
            let graph = graph.and_then(|graph| {
                graph.inspect_err(|error| tracing::debug!(%error, "launching one by one")).ok()
            });
            Batch { members: members.into(), graph: graph.map(Mutex::new) }
        });
        Self { batches: batches.collect() }
    }

    /// # Safety
    /// `commands` are those that this was made of, and `bindings` are valid for them.
    pub unsafe fn launch(
        &self,
        context: &GpuContext<D>,
        commands: &[LinkedCommand<D>],
        bindings: &Bindings<'_>,
    ) -> Result<()> {
        let driver = &context.driver;
        for batch in &self.batches {
            let mut members = batch.members.iter().map(|&index| &commands[index]);
            let recorded = batch.graph.as_ref().map(Mutex::lock).filter(|recorded| {
                let mut nodes = members.clone().zip(&recorded.bound);
                driver.graph_headroom_bytes() == 0
                    || nodes
                        .all(|(command, bound)| BoundArguments::new(command, bindings) == *bound)
                    || context.reserve_graph_headroom()
            });
            let Some(mut recorded) = recorded else {
                // SAFETY: the caller guarantees the bindings.
                members.try_for_each(|command| unsafe { command.enqueue(context, bindings) })?;
                continue;
            };
            let RecordedGraph { graph, bound } = &mut *recorded;
            let mut bytes = [0; MAX_ARGUMENT_BYTES];
            for (index, command) in members.enumerate() {
                let requested = BoundArguments::new(command, bindings);
                if requested != bound[index]
                    && let Some(launch) = command.command().as_launch()
                {
                    let arguments = command.write_arguments(launch, bindings, &mut bytes);
                    // SAFETY: the node is this launch, and the caller guarantees the bindings.
                    unsafe { graph.update(driver, index, arguments)? };
                    bound[index] = requested;
                }
            }
            // SAFETY: every node now holds this run's addresses.
            unsafe { graph.launch(driver)? };
        }
        Ok(())
    }
}

impl<D: Driver> GpuContext<D> {
    /// Whether enough memory is free to create or update a graph.
    pub fn reserve_graph_headroom(&self) -> bool {
        self.pool.ensure_free_bytes(&self.driver, self.driver.graph_headroom_bytes())
    }
}

/// Whether a graph of `commands` would be faster than their launches.
///
/// Loop nests do not count: they serve shapes that are used only a few times, and creating a graph
/// takes longer than that saves.
pub(crate) fn is_graph_profitable<'a, D: Driver>(
    commands: impl Iterator<Item = &'a LinkedCommand<D>>,
) -> bool {
    let mut short_launches = commands.map(LinkedCommand::command).filter(|command| {
        matches!(&command.kind, CommandKind::Launch(_, algorithm) if *algorithm != Algorithm::LoopNest) && command.seconds < SHORT_SECONDS
    });
    short_launches.nth(MIN_SHORT_LAUNCHES - 1).is_some()
}

/// For each command, the earlier ones that it waits for, in ascending order.
fn find_command_dependencies<D: Driver>(commands: &[LinkedCommand<D>]) -> Vec<Vec<usize>> {
    let steps = commands.chunk_by(|a, b| a.step == b.step).collect_vec();
    // The commands of a step form a chain, so a later step waits for the last of them.
    let (mut last_commands, mut dependencies) = (Vec::new(), Vec::with_capacity(commands.len()));
    for (step, earlier_steps) in
        steps.iter().zip(find_dependencies(steps.iter().map(|step| step[0].instruction())))
    {
        let (first, last) = (dependencies.len(), dependencies.len() + step.len() - 1);
        dependencies
            .push(earlier_steps.into_iter().map(|earlier| last_commands[earlier]).collect());
        dependencies.extend((first..last).map(|previous| vec![previous]));
        last_commands.push(last);
    }
    dependencies
}

/// A graph of the launches `members`. What they wait for outside it is queued ahead of it.
///
/// # Safety
/// `bindings` are valid for `commands`.
unsafe fn record_graph<D: Driver>(
    driver: &D,
    commands: &[LinkedCommand<D>],
    members: &[usize],
    dependencies: &[Vec<usize>],
    bindings: &Bindings<'_>,
) -> Result<RecordedGraph<D>> {
    let node_of: HashMap<_, _> = members.iter().copied().zip(0..).collect();
    let inside = |index: &usize| {
        dependencies[*index].iter().filter_map(|o| node_of.get(o).copied()).collect()
    };
    let mut dependencies: Vec<Vec<usize>> = members.iter().map(inside).collect();
    limit_width(&mut dependencies, members.iter().map(|&index| commands[index].command().seconds));
    remove_transitive_edges(&mut dependencies);

    let (mut nodes, mut bound, mut bytes) = (Vec::new(), Vec::new(), [0; MAX_ARGUMENT_BYTES]);
    for (command, dependencies) in members.iter().map(|&index| &commands[index]).zip(dependencies) {
        let (Some(launch), Some(function)) =
            (command.command().as_launch(), command.function.clone())
        else {
            unreachable!("calls and launches differ in rank")
        };
        let arguments = command.write_arguments(launch, bindings, &mut bytes).into();
        let geometry = launch.geometry;
        nodes.push(Node { function, geometry, arguments, dependencies });
        bound.push(BoundArguments::new(command, bindings));
    }
    // SAFETY: each node is a launch of its kernel, on the caller's bindings.
    Ok(RecordedGraph { graph: unsafe { driver.create_graph(nodes)? }, bound })
}
