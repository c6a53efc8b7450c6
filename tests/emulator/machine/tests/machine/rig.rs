//! Runs short kernels on one allocation, whose address is in `%m`.
//!
//! `[%m+4096]` is a multicast address, whose four copies are the 256 bytes at 256, 512, 768 and 0.
//! `[%m+8192]` is another, whose second copy is uninitialised.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use fastrand::Rng;
use ptx_machine::{
    AddressSpace, Block, Clock, Counters, Device, Fault, Kernel, Launch, Link, Mapping, Module,
    ParseError, Path, Progress, Region, Tick,
};

const BASE: u64 = 0x10000;
/// The allocation's bytes. The first half starts as zeros, and the second uninitialised.
pub(crate) const LEN: usize = 2048;
/// The line of a body's first statement, where no functions come before the kernel.
pub(crate) const FIRST_LINE: u32 = 8;

#[repr(align(16))]
struct Words([AtomicU32; LEN / 4]);

struct Memory {
    data: Words,
    shadow: Words,
}

struct Space {
    memory: Arc<Memory>,
    link: Link,
    device: Device,
}

impl Space {
    fn lend(&self, offset: usize, len: usize) -> Mapping {
        let start = |words: &Words| NonNull::from(&words.0[offset / 4..][..len / 4]).cast();
        let (data, shadow, owner) = (
            start(&self.memory.data),
            start(&self.memory.shadow),
            self.memory.clone(),
        );
        // SAFETY: both are aligned atomics of that length, which the owner holds.
        unsafe {
            Mapping::new(
                BASE + offset as u64,
                len as u64,
                data,
                Some(shadow),
                self.link,
                Arc::default(),
                owner,
            )
        }
        .held_by(Some(0))
    }
}

impl AddressSpace for Space {
    fn resolve(&self, address: u64) -> Result<Region, String> {
        let offsets: &[usize] = match address.wrapping_sub(BASE) as usize {
            0..LEN => return Ok(Region::Memory(self.lend(0, LEN))),
            4096..4352 => &[256, 512, 768, 0],
            8192..8448 => &[256, 1024],
            _ => return Err("there is no allocation there".into()),
        };
        let copy = |&offset: &usize| self.lend(offset, 256).seen_at(address & !255);
        Ok(Region::Multicast(offsets.iter().map(copy).collect()))
    }

    fn device(&self) -> &Device {
        &self.device
    }
}

pub(crate) fn parse(target: u32, functions: &str, body: &str) -> Result<Arc<Kernel>, ParseError> {
    let text = format!(
        ".version 8.6\n.target sm_{target}\n.address_size 64\n{functions}.visible .entry test(.param .u64 memory) {{
        .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<16>; .reg .b64 %d<8>; .reg .b32 %t; .reg .b64 %m, %own;
        .shared .align 16 .b8 scratch[512];
        ld.param.u64 %m, [memory]; mov.u32 %t, %tid.x; mad.wide.u32 %own, %t, 4, %m;
        {body}\nret; }}"
    );
    Ok(Module::parse(&text)?.entry("test")?.unwrap())
}

pub(crate) fn kernel(body: &str) -> Arc<Kernel> {
    parse(90, "", body).unwrap()
}

/// One block, and the device that runs it.
pub(crate) struct Actor {
    pub kernel: Arc<Kernel>,
    pub threads: u32,
    pub device: usize,
}

#[derive(Debug)]
pub(crate) struct Run {
    pub words: Vec<u32>,
    pub counters: Counters,
}

#[derive(Debug)]
pub(crate) enum Stop {
    Fault(Fault),
    /// Where the threads that only spin are.
    Spinning(String),
}

fn memory() -> Arc<Memory> {
    let words = |value: fn(usize) -> u32| Words(std::array::from_fn(|index| value(index).into()));
    Arc::new(Memory {
        data: words(|_| 0),
        shadow: words(|index| u32::from(index < LEN / 8) * 0x0180_ff7f),
    })
}

fn space(memory: &Arc<Memory>, link: Link) -> Arc<Space> {
    Arc::new(Space {
        memory: memory.clone(),
        link,
        device: Device::default(),
    })
}

impl Actor {
    fn launch(&self, space: Arc<Space>, hostility: Option<u64>) -> Arc<Launch> {
        Arc::new(Launch {
            kernel: self.kernel.clone(),
            parameters: BASE.to_le_bytes().into(),
            grid: [1; 3],
            block: [self.threads, 1, 1],
            dynamic_shared: 0,
            starts_early: false,
            space,
            hostility,
        })
    }
}

/// Runs each actor on an SM of its own, and gives their critical paths. Devices other than 0 use the link.
pub(crate) fn time(actors: &[Actor], link: Link) -> Vec<Path> {
    let (memory, mut clock) = (memory(), Clock::new(true));
    let ids = Vec::from_iter(actors.iter().enumerate().map(|(sm, actor)| {
        let link = if actor.device == 0 { Link::Local } else { link };
        let launch = actor.launch(space(&memory, link), None);
        clock.start(&launch, 0, (actor.device, sm), 0)
    }));
    let (mut paths, mut idle) = (BTreeMap::new(), 0);
    while paths.len() < ids.len() {
        match clock.run(&mut Counters::default()) {
            Tick::Ended(id, end) => drop(paths.insert(id, end.path(0))),
            Tick::Faulted(_, fault) => panic!("{fault}"),
            Tick::Spinning => idle += 1,
            Tick::Worked => {}
        }
        assert!(idle < 2000, "the actors only spin");
    }
    paths.into_values().collect()
}

pub(crate) fn run(actors: &[Actor], link: Link, seed: Option<u64>) -> Result<Run, Stop> {
    run_in(&memory(), actors, link, seed)
}

fn run_in(
    memory: &Arc<Memory>,
    actors: &[Actor],
    link: Link,
    seed: Option<u64>,
) -> Result<Run, Stop> {
    let spaces = [(); 4].map(|()| space(memory, link));
    let mut random = Rng::with_seed(seed.unwrap_or(0));
    let start = |actor: &Actor| {
        let hostility = seed.map(|_| random.u64(..));
        Block::new(&actor.launch(spaces[actor.device].clone(), hostility), 0)
    };
    let mut blocks: Vec<Block> = actors.iter().map(start).collect();
    let (mut counters, mut idle) = (Counters::default(), 0);
    while !blocks.is_empty() {
        let index = random.usize(..blocks.len());
        for _ in 0..1 << random.u32(..4) {
            match blocks[index].run(&mut counters).map_err(Stop::Fault)? {
                Progress::Worked => idle = 0,
                Progress::Spinning if idle > 2000 => {
                    return Err(Stop::Spinning(blocks[index].whereabouts()));
                }
                Progress::Spinning => idle += 1,
                Progress::Done => {
                    blocks.swap_remove(index);
                    break;
                }
            }
        }
    }
    let words = memory
        .data
        .0
        .iter()
        .map(|word| word.load(Ordering::Relaxed))
        .collect();
    Ok(Run { words, counters })
}

pub(crate) fn run_alone(kernel: Arc<Kernel>, threads: u32, seed: Option<u64>) -> Result<Run, Stop> {
    run(
        &[Actor {
            kernel,
            threads,
            device: 0,
        }],
        Link::Local,
        seed,
    )
}

/// Runs one block on memory that starts with these bytes, and gives what the memory then holds.
pub(crate) fn transform(kernel: Arc<Kernel>, threads: u32, bytes: &[u8]) -> Result<Vec<u8>, Stop> {
    let memory = memory();
    for (index, &word) in bytes.as_chunks().0.iter().enumerate() {
        memory.data.0[index].store(u32::from_le_bytes(word), Ordering::Relaxed);
        memory.shadow.0[index].store(u32::MAX, Ordering::Relaxed);
    }
    let actor = Actor {
        kernel,
        threads,
        device: 0,
    };
    let words = run_in(&memory, &[actor], Link::Local, None)?.words;
    Ok(words.into_iter().flat_map(u32::to_le_bytes).collect())
}

/// The tame run, and some hostile ones.
pub(crate) fn seeds() -> impl Iterator<Item = Option<u64>> {
    (0..40).map(Some).chain([None])
}
