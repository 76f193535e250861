//! Runs a launch: blocks one after another, with a fiber for each thread.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_void};
use std::{fs, ptr};

use corosensei::stack::{DefaultStack, Stack};
use corosensei::{Coroutine, CoroutineResult, Yielder};
use einsmith_core::backend::Address;
use einsmith_kernels::Geometry;
use half::{bf16, f16};
use libloading::Library;
use parking_lot::Mutex;

use crate::compiler::create_build_error;
use crate::memory::{Buffer, Memory, POISON, pointer};
use crate::scheduler::{Group, Scheduler};

const STACK_BYTES: usize = 256 << 10;
/// The maximum size of one thread's argument to `gather_from`.
const GATHER_BYTES: usize = 128;
/// The larger group size that `gather_from` supports. The smaller is the warp size.
const WARPGROUP: usize = 128;

thread_local! {
    /// Mapping a stack takes longer than most threads run.
    static STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

/// A kernel that an [`Emulator`](crate::Emulator) has loaded.
pub struct Function {
    pub(crate) entry: unsafe extern "C" fn(*const c_void),
    /// The library's one [`State`], which a launch locks for its duration.
    pub(crate) state: Mutex<*mut State>,
    /// The size of its one parameter.
    pub argument_bytes: usize,
    pub(crate) shared_bytes: usize,
    _library: Library,
}

// SAFETY: the state is only reached through its mutex.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// # Safety
    /// `binary` came from [`compile`](crate::compiler::compile).
    pub(crate) unsafe fn load(binary: &[u8], shared_bytes: usize) -> einsmith_core::Result<Self> {
        // The loader identifies libraries by file name, so each name must be unique.
        let file =
            tempfile::Builder::new().rand_bytes(20).tempfile().map_err(create_build_error)?;
        fs::write(&file, binary).map_err(create_build_error)?;
        // SAFETY: `compile` gives these symbols these types, and the library outlives their use.
        unsafe {
            let library = Library::new(file.path())
                .map_err(|error| create_build_error(format!("{error:?}")))?;
            let state = library.get::<extern "C" fn() -> *mut State>("emulated_state");
            let argument_bytes = library.get::<*const usize>("emulated_argument_bytes");
            Ok(Self {
                entry: *library.get("emulated_entry").map_err(create_build_error)?,
                state: Mutex::new(state.map_err(create_build_error)?()),
                argument_bytes: **argument_bytes.map_err(create_build_error)?,
                shared_bytes,
                _library: library,
            })
        }
    }
}

/// `State` in prelude.h.
#[repr(C)]
pub(crate) struct State {
    thread: [u32; 3],
    block: [u32; 3],
    grid: [u32; 3],
    threads: [u32; 3],
    warp_size: u32,
    shared: Address,
    local_ranges: [[usize; 2]; 3],
    host: &'static Host,
    context: *const (),
}

/// `Host` in support.cpp.
#[repr(C)]
struct Host {
    fault: unsafe extern "C" fn(&BlockContext, *const c_char, u32),
    check: extern "C" fn(&BlockContext, Address, usize, bool),
    barrier: extern "C" fn(&BlockContext, bool) -> bool,
    gather: unsafe extern "C" fn(&BlockContext, usize, *const u8, usize) -> Address,
    copy_async: extern "C" fn(&BlockContext, Address, Address, usize, bool),
    commit_copies: extern "C" fn(&BlockContext),
    wait_copies: extern "C" fn(&BlockContext, usize),
    wait_for_previous_grid: extern "C" fn(&BlockContext),
    f16_to_float: extern "C" fn(u16) -> f32,
    float_to_f16: extern "C" fn(f32) -> u16,
    float_to_bf16: extern "C" fn(f32) -> u16,
}

static HOST: Host = {
    extern "C" fn f16_to_float(bits: u16) -> f32 {
        f16::from_bits(bits).to_f32()
    }
    extern "C" fn float_to_f16(value: f32) -> u16 {
        f16::from_f32(value).to_bits()
    }
    extern "C" fn float_to_bf16(value: f32) -> u16 {
        bf16::from_f32(value).to_bits()
    }
    Host {
        fault,
        check,
        barrier,
        gather,
        copy_async,
        commit_copies,
        wait_copies,
        wait_for_previous_grid,
        f16_to_float,
        float_to_f16,
        float_to_bf16,
    }
};

/// Why a fiber has stopped.
enum YieldReason {
    Wait(Group),
    Fault(String),
}

/// An asynchronous copy that has not completed.
struct PendingCopy {
    target: Address,
    bytes: usize,
    data: [u8; 16],
    /// The number of groups that were committed before it.
    group: usize,
}

#[derive(Default)]
struct Thread {
    yielder: Cell<Option<*const Yielder<(), YieldReason>>>,
    copies: RefCell<VecDeque<PendingCopy>>,
    committed: Cell<usize>,
    barriers: Cell<usize>,
    /// The number of gathers from its warp and from its warpgroup.
    gathers: [Cell<usize>; 2],
    touched_global: Cell<bool>,
}

/// What the fibers of one block share.
struct BlockContext<'a> {
    memory: &'a Memory,
    warp_size: usize,
    shared: &'a Buffer,
    /// Double-buffered for each group, since one thread can be a call ahead of the rest.
    gathered: &'a Buffer,
    /// The results of `__syncthreads_or`, double-buffered for the same reason.
    votes: [Cell<bool>; 2],
    threads: Vec<Thread>,
    running: Cell<usize>,
    scheduler: &'a RefCell<Scheduler>,
}

impl BlockContext<'_> {
    fn thread(&self) -> &Thread {
        &self.threads[self.running.get()]
    }

    fn suspend_fiber(&self, reason: YieldReason) {
        let yielder = self.thread().yielder.get().expect("a fiber stores it as it starts");
        // SAFETY: the yielder lives on the stack of the running fiber.
        unsafe { &*yielder }.suspend(reason);
    }

    fn fail(&self, message: String) -> ! {
        self.suspend_fiber(YieldReason::Fault(message));
        unreachable!("a fiber that has faulted is not resumed")
    }

    /// Runs the block that `state` names.
    ///
    /// # Safety
    /// The caller holds `state`, which is `function`'s, and `arguments` are the kernel's.
    unsafe fn run_block(
        &self,
        function: &Function,
        state: *mut State,
        arguments: &[u8],
        stacks: &mut Vec<DefaultStack>,
    ) -> Result<(), String> {
        let (entry, arguments) = (function.entry, arguments.as_ptr());
        let start = |thread: &Thread| {
            let stack = stacks.pop().map_or_else(|| DefaultStack::new(STACK_BYTES), Ok);
            let stack = stack.expect("there is address space for a stack");
            let range = [stack.limit().get(), stack.base().get() - stack.limit().get()];
            let slot = thread.yielder.as_ptr();
            // SAFETY: the fiber ends or is reset before this function returns, so the pointers
            // last.
            let fiber = Coroutine::with_stack(stack, move |yielder, ()| unsafe {
                *slot = Some(ptr::from_ref(yielder));
                entry(arguments.cast());
            });
            (fiber, range)
        };
        let mut fibers: Vec<_> = self.threads.iter().map(start).collect();

        self.scheduler.borrow_mut().start(fibers.len());
        let result = loop {
            let Some(thread) = self.scheduler.borrow_mut().next() else {
                break self.scheduler.borrow().find_blocked_group().map_or(
                    Ok(()),
                    |Group { first, size }| {
                        Err(format!("threads {first} to {} deadlock", first + size - 1))
                    },
                );
            };
            let (fiber, stack) = &mut fibers[thread];
            self.running.set(thread);
            // SAFETY: the caller holds the state, and no fiber is running.
            unsafe { ((*state).thread[0], (*state).local_ranges[0]) = (thread as u32, *stack) };
            match fiber.resume(()) {
                CoroutineResult::Return(()) => self.scheduler.borrow_mut().finish(thread),
                CoroutineResult::Yield(YieldReason::Wait(group)) => {
                    self.scheduler.borrow_mut().arrive(group);
                }
                CoroutineResult::Yield(YieldReason::Fault(error)) => {
                    break Err(format!("thread {thread} {error}"));
                }
            }
        };
        for (mut fiber, _) in fibers {
            // SAFETY: a paused fiber holds only the kernel's plain data and borrows of `self`.
            unsafe { fiber.force_reset() };
            stacks.push(fiber.into_stack());
        }
        result
    }
}

/// Runs every block, or describes the first fault.
///
/// # Safety
/// `arguments` holds the kernel's parameter.
pub(crate) unsafe fn launch(
    function: &Function,
    geometry: Geometry,
    arguments: &[u8],
    warp_size: usize,
    memory: &Memory,
) -> Result<(), String> {
    let state = function.state.lock();
    let threads = geometry.threads as usize;
    let shared = Buffer::new(geometry.shared_bytes as usize);
    let gathered = Buffer::new(threads.next_multiple_of(WARPGROUP) * 4 * GATHER_BYTES);
    let scheduler = RefCell::default();
    let [width, height] = geometry.grid;
    // In reverse, so that a block that overruns into the next one's output leaves a wrong result.
    for (x, y) in (0..height).flat_map(|y| (0..width).map(move |x| (x, y))).rev() {
        shared.poison();
        let context = BlockContext {
            memory,
            warp_size,
            shared: &shared,
            gathered: &gathered,
            votes: Default::default(),
            threads: (0..threads).map(|_| Thread::default()).collect(),
            running: Cell::new(0),
            scheduler: &scheduler,
        };
        // SAFETY: the lock gives exclusive access to the state, and the caller guarantees the
        // validity of the arguments.
        let result = unsafe {
            state.write(State {
                thread: [0; 3],
                block: [x, y, 0],
                grid: [width, height, 1],
                threads: [geometry.threads, 1, 1],
                warp_size: warp_size as u32,
                shared: shared.start,
                local_ranges: [
                    [0; 2],
                    [shared.start, shared.bytes],
                    [gathered.start, gathered.bytes],
                ],
                host: &HOST,
                context: ptr::from_ref(&context).cast(),
            });
            STACKS.with_borrow_mut(|stacks| context.run_block(function, *state, arguments, stacks))
        };
        result.map_err(|error| format!("in block ({x}, {y}), {error}"))?;
    }
    Ok(())
}

/// # Safety
/// `message` is a C string.
unsafe extern "C" fn fault(context: &BlockContext, message: *const c_char, line: u32) {
    // SAFETY: the caller guarantees that.
    let message = unsafe { CStr::from_ptr(message) }.to_string_lossy();
    context.fail(if line == 0 { message.into() } else { format!("{message} on line {line}") });
}

/// Checks an access that is not within the thread's stack or the block's shared memory.
extern "C" fn check(context: &BlockContext, address: Address, bytes: usize, write: bool) {
    context.thread().touched_global.set(true);
    if let Err(access) = context.memory.check(address, bytes) {
        let access = context.shared.find_offset(address).map_or(access, |offset| {
            format!(
                "{bytes} bytes at offset {offset} of a shared memory of {}",
                context.shared.bytes
            )
        });
        context.fail(format!("{} {access}", if write { "writes" } else { "reads" }));
    }
}

extern "C" fn barrier(context: &BlockContext, vote: bool) -> bool {
    let block = Group { first: 0, size: context.threads.len() };
    let count = &context.thread().barriers;
    let result = &context.votes[count.replace(count.get() + 1) % 2];
    result.set(vote || (result.get() && context.scheduler.borrow().has_waiters(block)));
    context.suspend_fiber(YieldReason::Wait(block));
    result.get()
}

/// # Safety
/// `local` is valid for `bytes`, which is at most [`GATHER_BYTES`].
unsafe extern "C" fn gather(
    context: &BlockContext,
    size: usize,
    local: *const u8,
    bytes: usize,
) -> Address {
    let Some(kind) = [context.warp_size, WARPGROUP].iter().position(|&supported| supported == size)
    else {
        context.fail(format!("gathers from {size} threads, but a warp has {}", context.warp_size));
    };
    let lane = context.running.get() % size;
    let group = Group { first: context.running.get() - lane, size };
    let count = &context.thread().gathers[kind];
    let quarter = 2 * kind + count.replace(count.get() + 1) % 2;
    let array =
        context.gathered.start + quarter * context.gathered.bytes / 4 + group.first * GATHER_BYTES;
    // SAFETY: the array has `GATHER_BYTES` for each thread of the group.
    unsafe {
        if !context.scheduler.borrow().has_waiters(group) {
            pointer(array).write_bytes(POISON, size * bytes);
        }
        pointer(array + lane * bytes).copy_from(local, bytes);
    }
    context.suspend_fiber(YieldReason::Wait(group));
    array
}

extern "C" fn copy_async(
    context: &BlockContext,
    target: Address,
    source: Address,
    bytes: usize,
    in_bounds: bool,
) {
    if !target.is_multiple_of(bytes) || (in_bounds && !source.is_multiple_of(bytes)) {
        context.fail(format!("makes a misaligned asynchronous copy of {bytes} bytes"));
    }
    if !context.shared.contains(target, bytes) {
        let (offset, size) =
            (target.wrapping_sub(context.shared.start) as isize, context.shared.bytes);
        context
            .fail(format!("copies {bytes} bytes to offset {offset} of a shared memory of {size}"));
    }
    let mut data = [0; 16];
    if in_bounds {
        check(context, source, bytes, false);
        // SAFETY: the source has been checked, and the prelude allows at most 16 bytes.
        unsafe { pointer(source).copy_to(data.as_mut_ptr(), bytes) };
    }
    // A real copy may complete at any time before its wait, so the old contents are invalid now.
    // SAFETY: the target has been checked.
    unsafe { pointer(target).write_bytes(POISON, bytes) };
    let group = context.thread().committed.get();
    context.thread().copies.borrow_mut().push_back(PendingCopy { target, bytes, data, group });
}

extern "C" fn commit_copies(context: &BlockContext) {
    context.thread().committed.update(|groups| groups + 1);
}

extern "C" fn wait_copies(context: &BlockContext, pending: usize) {
    let completed_groups = context.thread().committed.get().saturating_sub(pending);
    let mut copies = context.thread().copies.borrow_mut();
    while let Some(copy) = copies.pop_front_if(|copy| copy.group < completed_groups) {
        // SAFETY: `copy_async` has checked the target.
        unsafe { pointer(copy.target).copy_from(copy.data.as_ptr(), copy.bytes) };
    }
}

extern "C" fn wait_for_previous_grid(context: &BlockContext) {
    if context.thread().touched_global.get() {
        context.fail("touches global memory before it waits for the previous grid".into());
    }
}
