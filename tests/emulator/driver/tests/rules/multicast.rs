//! Multicast objects, and kernels that use them.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::parent_id;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{process, thread};

use cudarc::driver::{CudaFunction, PushKernelArg};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::gpu::*;
use crate::mapping::*;

const MULTICAST_SUPPORTED: u32 = 132;
const RANKS: i32 = 3;

fn switched() -> Emulator {
    Emulator::new()
        .devices(4)
        .sm(90)
        .link(Link::Nvlink)
        .multicast(true)
}

fn team(devices: i32, len: usize) -> Team {
    Team {
        devices: devices as u32,
        len,
        handle_types: SHAREABLE.into(),
        flags: 0,
    }
}

fn new_object(devices: i32, len: usize) -> Result<u64, CUresult> {
    out(|object| create_team(object, &team(devices, len)))
}

fn kernel(gpu: &Gpu, name: &str) -> CudaFunction {
    let module = gpu
        .context
        .load_module(include_str!("multicast.ptx").into());
    module.unwrap().load_function(name).unwrap()
}

/// One device's part in an object of one granule.
struct Member {
    gpu: Gpu,
    device: i32,
    object: u64,
    own: u64,
    all: u64,
}

impl Member {
    fn join(device: i32, object: u64) -> Self {
        let gpu = Gpu::new(device as usize);
        let memory = create(device, GRANULE, SHAREABLE).unwrap();
        let own = show(memory, GRANULE, device);
        assert_eq!(
            [zero(own, GRANULE), add_device(object, device)],
            [CUDA_SUCCESS; 2]
        );
        assert_eq!(
            [bind(object, 0, memory, 0, GRANULE, 0), release(memory)],
            [CUDA_SUCCESS; 2]
        );
        let all = show(object, GRANULE, device);
        Self {
            gpu,
            device,
            object,
            own,
            all,
        }
    }

    fn all_reduce(&self) -> Result<Vec<f32>, CUresult> {
        let (kernel, stream) = (kernel(&self.gpu, "all_reduce"), &self.gpu.stream);
        let mut values =
            Vec::from_iter((0..4 * RANKS).map(|index| (index << (4 * self.device)) as f32));
        unsafe {
            result::memcpy_htod_async(self.own + 128, &values, stream.cu_stream()).unwrap();
            let mut launch = stream.launch_builder(&kernel);
            launch
                .arg(&self.own)
                .arg(&self.all)
                .arg(&self.device)
                .launch(shape(1, 1, 0))
                .unwrap();
            stream.synchronize().map_err(|error| error.0)?;
            result::memcpy_dtoh_sync(&mut values, self.own + 128).unwrap();
        }
        Ok(values)
    }

    /// Joins, sums and leaves, in step with the other ranks.
    fn take_part(device: i32, object: u64, meet: impl Fn()) {
        let member = Self::join(device, object);
        meet();
        let sums = (0..4 * RANKS).map(|index| (index * 0x111) as f32);
        assert_eq!(member.all_reduce(), Ok(sums.collect()));
        assert_eq!(testing::traffic(member.all).stores.0, [0, 0, 0, 0, 1]);
        meet();
        hide(member.all, GRANULE);
        hide(member.own, GRANULE);
        assert_eq!(used(), GRANULE);
        assert_eq!(
            [unbind(member.object, device, 0, GRANULE), release(object)],
            [CUDA_SUCCESS; 2]
        );
        assert_eq!(used(), 0);
    }
}

#[test]
fn only_switched_machines_have_it() {
    for (emulator, expected) in [
        (switched(), 1),
        (switched().sm(100).env("CUDA_VISIBLE_DEVICES", "2"), 1),
        (switched().sm(89), 0),
        (switched().devices(1), 0),
        (switched().link(Link::Pcie), 0),
        (switched().multicast(false), 0),
    ] {
        emulator.run(|| {
            result::init().unwrap();
            assert_eq!(
                out(|value| get_attribute(value, MULTICAST_SUPPORTED, 0)),
                Ok(expected)
            );
            assert_eq!(
                new_object(2, GRANULE).err(),
                (expected == 0).then_some(CUDA_ERROR_NOT_SUPPORTED)
            );
        });
    }
}

#[test]
fn threads_sum_through_one_object_and_leave_nothing() {
    for seed in [None, Some(1), Some(2), Some(3)] {
        switched()
            .seed(seed)
            .deadline(Duration::from_secs(120))
            .run(|| {
                result::init().unwrap();
                let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
                let before = descriptors();
                let object = new_object(RANKS, GRANULE).unwrap();
                let (descriptor, barrier) =
                    (export(object).unwrap(), &Barrier::new(RANKS as usize));
                assert_eq!(release(object), CUDA_SUCCESS);
                thread::scope(|scope| {
                    for device in 0..RANKS {
                        let object = import(descriptor.as_raw_fd()).unwrap();
                        scope.spawn(move || {
                            Member::take_part(device, object, || _ = barrier.wait())
                        });
                    }
                });
                drop(descriptor);
                assert_eq!(descriptors(), before);
                assert_eq!(
                    testing::counters().multimem_stores.0,
                    [0, 0, 0, 0, RANKS as u64]
                );
            });
    }
}

/// A barrier between the first process and its children, which counts arrivals by a file's length.
fn meet_processes(first: u32) {
    let mut file = File::options()
        .create(true)
        .append(true)
        .open(tally(first))
        .unwrap();
    file.write_all(&[0]).unwrap();
    let wanted = file
        .stream_position()
        .unwrap()
        .next_multiple_of(RANKS as u64);
    let start = Instant::now();
    while file.metadata().unwrap().len() < wanted {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "a rank is missing"
        );
        thread::sleep(Duration::from_millis(1));
    }
}

fn tally(first: u32) -> String {
    format!("{}/multicast-{first}", env!("CARGO_TARGET_TMPDIR"))
}

#[test]
fn processes_sum_through_one_object() {
    for seed in 1..=3 {
        switched()
            .seed(seed)
            .deadline(Duration::from_secs(120))
            .run(|| {
                result::init().unwrap();
                if let Some(device) = role() {
                    return Member::take_part(device, import(0).unwrap(), || {
                        meet_processes(parent_id())
                    });
                }
                File::create(tally(process::id())).unwrap();
                let object = new_object(RANKS, GRANULE).unwrap();
                let others =
                    Vec::from_iter((1..RANKS).map(|device| spawn(device, export(object).unwrap())));
                Member::take_part(0, object, || meet_processes(process::id()));
                for mut other in others {
                    assert!(other.wait().unwrap().success());
                }
                fs::remove_file(tally(process::id())).unwrap();
            });
    }
}

#[test]
fn a_peer_that_has_gone_is_a_fault() {
    for (releases, phrase) in [(true, "GPU 1 has no memory bound"), (false, "has ended")] {
        reports(switched(), &[phrase], || {
            result::init().unwrap();
            if let Some(device) = role() {
                let member = Member::join(device, import(0).unwrap());
                if releases {
                    hide(member.all, GRANULE);
                    assert_eq!(release(member.object), CUDA_SUCCESS);
                    return;
                }
                process::exit(0);
            }
            let object = new_object(2, GRANULE).unwrap();
            let mut other = spawn(1, export(object).unwrap());
            let Member { gpu, all, .. } = Member::join(0, object);
            assert!(other.wait().unwrap().success());
            assert_eq!(
                gpu.run(&kernel(&gpu, "broadcast"), all),
                CUDA_ERROR_ILLEGAL_ADDRESS
            );
        });
    }
}

#[test]
fn a_stopped_process_holds_up_no_other() {
    switched().deadline(Duration::from_secs(60)).run(|| {
        result::init().unwrap();
        let rebind = |device, object, memory| {
            let calls = [
                bind(object, 0, memory, 0, GRANULE, 0),
                unbind(object, device, 0, GRANULE),
            ];
            assert_eq!(calls, [CUDA_SUCCESS; 2]);
        };
        let join = |device, object| {
            let gpu = Gpu::new(device as usize);
            assert_eq!(add_device(object, device), CUDA_SUCCESS);
            (gpu, create(device, GRANULE, SHAREABLE).unwrap())
        };
        if let Some(device) = role() {
            let (object, parent) = (import(0).unwrap(), parent_id());
            let (_gpu, memory) = join(device, object);
            while parent_id() == parent {
                rebind(device, object, memory);
            }
            return;
        }
        let object = new_object(2, GRANULE).unwrap();
        let mut other = spawn(1, export(object).unwrap());
        let (_gpu, memory) = join(0, object);
        let pid = Pid::from_child(&other);
        // Binding waits for the other to join.
        rebind(0, object, memory);
        for _ in 0..100 {
            thread::sleep(Duration::from_millis(1));
            kill_process(pid, Signal::STOP).unwrap();
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
            rebind(0, object, memory);
            kill_process(pid, Signal::CONT).unwrap();
        }
        other.kill().unwrap();
        other.wait().unwrap();
    });
}

#[test]
fn polling_for_an_absent_rank_is_a_deadlock() {
    switched().patience(Duration::from_secs(1)).run(|| {
        result::init().unwrap();
        let object = new_object(2, GRANULE).unwrap();
        let memory = create(1, GRANULE, SHAREABLE).unwrap();
        assert_eq!(add_device(object, 1), CUDA_SUCCESS);
        let member = Member::join(0, object);
        assert_eq!(bind(object, 0, memory, 0, GRANULE, 0), CUDA_SUCCESS);
        assert_eq!(zero(show(memory, GRANULE, 0), GRANULE), CUDA_SUCCESS);
        assert_eq!(member.all_reduce(), Err(CUDA_ERROR_LAUNCH_TIMEOUT));
    });
}

#[test]
fn teams_and_bindings_are_checked() {
    let impatient = switched().patience(Duration::from_millis(50));
    reports(impatient, &["2 devices, and it has only 1"], || {
        result::init().unwrap();
        let granularity = |option| out(|bytes| get_granularity(bytes, &team(2, 1), option));
        assert_eq!(
            [0, 1, 2].map(granularity),
            [Ok(GRANULE), Ok(512 << 20), Err(CUDA_ERROR_INVALID_VALUE)]
        );
        for (devices, len) in [(1, GRANULE), (5, GRANULE), (2, 0), (2, 4096)] {
            assert_eq!(new_object(devices, len), Err(CUDA_ERROR_INVALID_VALUE));
        }
        let len = 2 * GRANULE;
        let (object, address) = (new_object(2, len).unwrap(), reserve(len, 0).unwrap());
        let [memory, private, outsider] = [(0, SHAREABLE), (0, PRIVATE), (2, SHAREABLE)]
            .map(|(device, handle_types)| create(device, len, handle_types).unwrap());
        assert_eq!(
            [0, 0, 4].map(|device| add_device(object, device)),
            [
                CUDA_SUCCESS,
                CUDA_ERROR_INVALID_VALUE,
                CUDA_ERROR_INVALID_DEVICE
            ]
        );
        assert_eq!(
            [
                bind(object, 0, memory, 0, len, 0),
                map(address, len, object)
            ],
            [CUDA_ERROR_ILLEGAL_STATE; 2]
        );
        assert_eq!(
            [1, 2].map(|device| add_device(object, device)),
            [CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE]
        );
        let refused = [
            add_device(memory, 1),
            bind(object, 0, object, 0, len, 0),
            bind(object, 0, private, 0, len, 0),
            bind(object, 0, memory, 0, len, 1),
            bind(object, 0, memory, 0, 4096, 0),
            bind(object, 4096, memory, 0, GRANULE, 0),
            bind(object, 0, memory, 4096, GRANULE, 0),
            bind(object, GRANULE, memory, 0, len, 0),
            bind(object, 0, memory, GRANULE, len, 0),
            unbind(object, 0, 0, len),
        ];
        assert_eq!(refused, [CUDA_ERROR_INVALID_VALUE; 10]);
        assert_eq!(
            [
                bind(object, 0, memory, 0, len, 0),
                map(address, len, object)
            ],
            [CUDA_SUCCESS; 2]
        );
        assert_eq!(
            [
                bind(object, GRANULE, memory, 0, GRANULE, 0),
                unbind(object, 0, 0, GRANULE)
            ],
            [CUDA_ERROR_INVALID_VALUE; 2]
        );
        assert_eq!(
            [bind(object, 0, outsider, 0, len, 0), allow(address, len, 2)],
            [CUDA_ERROR_INVALID_DEVICE; 2]
        );
    });
}

#[test]
fn stores_follow_each_devices_bindings_and_need_multimem() {
    for misuse in [
        "only `multimem`",
        "not a multicast address",
        "GPU 1 has no memory bound",
        "has not opened",
    ] {
        reports(switched(), &[misuse], || {
            let (peer, gpu) = (Gpu::new(1), Gpu::new(0));
            let (len, step) = (2 * GRANULE, GRANULE as u64);
            let object = new_object(2, len).unwrap();
            let [straight, crossed] = [0, 1].map(|device| create(device, len, SHAREABLE).unwrap());
            let calls = [
                add_device(object, 0),
                add_device(object, 1),
                bind(object, 0, straight, 0, len, 0),
                bind(object, 0, crossed, GRANULE, GRANULE, 0),
                bind(object, GRANULE, crossed, 0, GRANULE, 0),
            ];
            assert_eq!(calls, [CUDA_SUCCESS; 5]);
            let [all, straight, crossed] = [object, straight, crossed].map(|it| show(it, len, 0));
            assert_eq!(
                [straight, crossed, all].map(|it| zero(it, len)),
                [CUDA_SUCCESS, CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE]
            );
            let broadcast = kernel(&gpu, "broadcast");
            assert_eq!(
                [all + 4, all + step].map(|word| gpu.run(&broadcast, word)),
                [CUDA_SUCCESS; 2]
            );
            let words = |base: u64| [0, 4, step, step + 4].map(|offset| gpu.peek(base + offset));
            assert_eq!(
                [words(straight), words(crossed)],
                [[0, 7, 7, 0], [7, 0, 0, 7]]
            );
            assert_eq!(unbind(object, 1, GRANULE, GRANULE), CUDA_SUCCESS);
            let outcome = match misuse {
                "only `multimem`" => gpu.run(&gpu.set_byte, all),
                "not a multicast address" => gpu.run(&broadcast, straight),
                "has not opened" => peer.run(&kernel(&peer, "broadcast"), all),
                _ => gpu.run(&broadcast, all + step),
            };
            assert_eq!(outcome, CUDA_ERROR_ILLEGAL_ADDRESS);
        });
    }
}

#[test]
fn a_mapping_off_the_recommended_granularity_is_reported() {
    reports(switched(), &["off the recommended granularity"], || {
        let (_gpu, object) = (Gpu::new(0), new_object(2, GRANULE).unwrap());
        assert_eq!(
            [0, 1].map(|device| add_device(object, device)),
            [CUDA_SUCCESS; 2]
        );
        show(object, GRANULE, 0);
    });
}
