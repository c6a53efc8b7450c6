//! Allocations, copies and host memory.

use std::fs;

use crate::gpu::*;

#[test]
fn copies_go_every_way() {
    Emulator::new().link(Link::None).run(|| unsafe {
        let (first, second) = (CudaContext::new(0).unwrap(), CudaContext::new(1).unwrap());
        let (near, far) = (first.new_stream().unwrap(), second.new_stream().unwrap());
        let values: Vec<u32> = (0..1000).collect();
        let copy = near.clone_dtod(&near.clone_htod(&values).unwrap()).unwrap();
        let mut remote = far.clone_dtod(&copy).unwrap();
        far.memset_zeros(&mut remote.slice_mut(1..3)).unwrap();
        let mut pinned = second.alloc_pinned::<u32>(1000).unwrap();
        far.memcpy_dtoh(&remote, &mut pinned).unwrap();
        assert_eq!(pinned.as_slice().unwrap()[..4], [0, 0, 0, 3]);
        assert_eq!(
            far.clone_dtoh(&far.clone_htod(&pinned).unwrap()).unwrap()[3..],
            values[3..]
        );
        assert_eq!(
            far.clone_dtoh(&far.alloc_zeros::<u8>(0).unwrap()),
            Ok(Vec::new())
        );

        let (address, mut halves) = (remote.leak(), [0_u16; 4]);
        assert_eq!(sys::cuMemsetD16_v2(address + 2, 0x1234, 2), CUDA_SUCCESS);
        assert_eq!(
            sys::cuMemcpy(halves.as_mut_ptr() as u64, address, 8),
            CUDA_SUCCESS
        );
        assert_eq!(halves, [0, 0x1234, 0x1234, 0]);
        assert_eq!(
            sys::cuMemsetD32_v2(address + 2, 0, 1),
            CUDA_ERROR_INVALID_VALUE
        );
        assert_eq!(
            code(result::memcpy_htod_sync(address + 1, &values)),
            CUDA_ERROR_INVALID_VALUE
        );
        assert_eq!(
            sys::cuMemcpyDtoH_v2(address as _, address, 4),
            CUDA_ERROR_INVALID_VALUE
        );
    });
}

#[test]
fn pageable_memory_is_read_at_the_call_and_pinned_memory_in_its_turn() {
    Emulator::new().run(|| unsafe {
        let gpu = Gpu::new(0);
        let (words, gate, stream) = (gpu.zeros(8), gpu.gate(), gpu.stream.cu_stream());
        let pinned = result::malloc_host(4, 0).unwrap().cast::<u32>();
        let mut pageable = [1_u32];
        gate.hold(&gpu.stream);
        *pinned = 1;
        result::memcpy_htod_async(words, &pageable, stream).unwrap();
        assert_eq!(
            sys::cuMemcpyHtoDAsync_v2(words + 4, pinned.cast(), 4, stream),
            CUDA_SUCCESS
        );
        pageable.as_mut_ptr().write_volatile(2);
        *pinned = 2;
        gate.open();
        let mut both = [0_u32; 2];
        result::memcpy_dtoh_async(&mut both, words, stream).unwrap();
        assert_eq!(both, [1, 2]);
    });
}

#[test]
fn an_overrun_by_one_byte_is_a_sticky_error() {
    let phrases = [
        "CUDA_ERROR_ILLEGAL_ADDRESS",
        "set_byte",
        "st.global.u8",
        "0 bytes past the end of the 256 bytes",
    ];
    reports(Emulator::new(), &phrases, || unsafe {
        let (gpu, bystander) = (Gpu::new(0), Gpu::new(1));
        let (bytes, _next) = (gpu.zeros(256), gpu.zeros(256));
        assert_eq!(gpu.run(&gpu.set_byte, bytes + 255), CUDA_SUCCESS);
        assert_eq!(
            gpu.run(&gpu.set_byte, bytes + 256),
            CUDA_ERROR_ILLEGAL_ADDRESS
        );
        assert_eq!(code(result::malloc_sync(4)), CUDA_ERROR_ILLEGAL_ADDRESS);
        assert_eq!(
            code(launch(&gpu.stream, &gpu.set_byte, bytes)),
            CUDA_ERROR_ILLEGAL_ADDRESS
        );
        assert_eq!(
            bystander.run(&bystander.add_one, bystander.zeros(4) + 1),
            CUDA_ERROR_MISALIGNED_ADDRESS
        );

        assert_eq!(sys::cuDevicePrimaryCtxReset_v2(0), CUDA_SUCCESS);
        let fresh = Gpu::new(0);
        assert_eq!(fresh.run(&fresh.add_one, fresh.zeros(4)), CUDA_SUCCESS);
    });
}

#[test]
fn fresh_memory_is_uninitialised_and_copies_carry_that() {
    Emulator::new().run(|| unsafe {
        let gpu = Gpu::new(0);
        let (fresh, zeroed) = (result::malloc_sync(8).unwrap(), gpu.zeros(16));
        result::memset_d8_sync(fresh, 0, 4).unwrap();
        result::memcpy_dtod_sync(zeroed + 4, fresh, 8).unwrap();
        assert_ne!(gpu.peek(zeroed + 8), 0);
        for offset in [0, 4, 12] {
            assert_eq!(gpu.run(&gpu.add_one, zeroed + offset), CUDA_SUCCESS);
            assert_eq!(gpu.peek(zeroed + offset), 1);
        }
        assert_eq!(gpu.run(&gpu.add_one, zeroed + 8), CUDA_ERROR_LAUNCH_FAILED);
    });
}

#[test]
fn pool_memory_lives_in_stream_order() {
    reports(
        Emulator::new(),
        &["has not reached its allocation", "in no live allocation"],
        || unsafe {
            let gpu = Gpu::new(0);
            let gate = gpu.gate();
            let word = gpu.stream.alloc_zeros::<u32>(1).unwrap().leak();
            gate.hold(&gpu.stream);
            result::free_async(word, gpu.stream.cu_stream()).unwrap();
            assert_eq!(
                code(result::free_async(word, gpu.stream.cu_stream())),
                CUDA_ERROR_INVALID_VALUE
            );
            assert_eq!(gpu.peek(word), 0);
            let early = result::malloc_async(gpu.stream.cu_stream(), 4).unwrap();
            let other = gpu.context.new_stream().unwrap();
            launch(&other, &gpu.set_byte, early).unwrap();
            assert_eq!(code(other.synchronize()), CUDA_ERROR_ILLEGAL_ADDRESS);

            let gpu = Gpu::new(1);
            let freed = gpu.stream.alloc_zeros::<u32>(1).unwrap().leak();
            result::free_sync(freed).unwrap();
            assert_eq!(gpu.run(&gpu.add_one, freed), CUDA_ERROR_ILLEGAL_ADDRESS);
        },
    );
}

#[test]
fn allocations_are_counted_and_found() {
    Emulator::new().run(|| unsafe {
        let gpu = Gpu::new(0);
        let (bytes, mut base) = (gpu.zeros(1000), 0);
        let (free, total) = gpu.context.mem_get_info().unwrap();
        assert_eq!(total - free, 1000);
        assert_eq!(code(result::malloc_sync(total)), CUDA_ERROR_OUT_OF_MEMORY);
        assert_eq!(code(result::malloc_sync(0)), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(
            out(|len| sys::cuMemGetAddressRange_v2(&mut base, len, bytes + 999)),
            Ok(1000)
        );
        assert_eq!(base, bytes);
        assert_eq!(code(result::free_sync(bytes + 1)), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(
            [(); 2].map(|()| code(result::free_sync(bytes))),
            [CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE]
        );
        assert_eq!(gpu.context.mem_get_info(), Ok((total, total)));
    });
}

#[test]
fn zeroed_arenas_take_no_pages_and_allocations_no_descriptors() {
    let resident_pages = || {
        let sizes = fs::read_to_string("/proc/self/statm").unwrap();
        sizes.split(' ').nth(1).unwrap().parse::<usize>().unwrap()
    };
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    Emulator::new().run(|| {
        let gpu = Gpu::new(0);
        let before = (resident_pages(), descriptors());
        for _ in 0..4 {
            for arena in [
                gpu.zeros(80 << 20),
                gpu.stream.alloc_zeros::<u8>(80 << 20).unwrap().leak(),
            ] {
                let word = arena + (40 << 20);
                assert_eq!(
                    (gpu.run(&gpu.add_one, word), gpu.peek(word)),
                    (CUDA_SUCCESS, 1)
                );
                unsafe { result::memset_d8_sync(arena + 1, 0, 60 << 20) }.unwrap();
                assert_eq!(gpu.peek(word), 0);
            }
        }
        assert!((resident_pages() - before.0) * rustix::param::page_size() < 80 << 20);
        (0..100).for_each(|_| _ = gpu.zeros(4));
        assert_eq!(descriptors(), before.1 + 1);
    });
}

#[test]
fn registered_memory_has_a_device_address_of_its_own() {
    reports(
        Emulator::new(),
        &["is a host address", "not as portable"],
        || unsafe {
            let [stranger, gpu] = [1, 0].map(Gpu::new);
            let mut words = [5_u32; 4];
            let host = words.as_mut_ptr().cast();
            let device_pointer =
                || out(|address| sys::cuMemHostGetDevicePointer_v2(address, host, 0));
            assert_eq!(device_pointer(), Err(CUDA_ERROR_INVALID_VALUE));
            assert_eq!(
                sys::cuMemHostUnregister(host),
                CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED
            );
            let register =
                || sys::cuMemHostRegister_v2(host, 16, sys::CU_MEMHOSTREGISTER_DEVICEMAP);
            assert_eq!(
                [register(), register()],
                [CUDA_SUCCESS, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED]
            );
            assert_eq!(sys::cuMemHostUnregister(host), CUDA_SUCCESS);
            assert_eq!(register(), CUDA_SUCCESS);

            let address = device_pointer().unwrap();
            assert_eq!(gpu.run(&gpu.add_one, address + 4), CUDA_SUCCESS);
            assert_eq!(host.cast::<[u32; 4]>().read(), [5, 6, 5, 5]);
            assert_eq!(
                stranger.run(&stranger.add_one, address),
                CUDA_ERROR_ILLEGAL_ADDRESS
            );
            assert_eq!(
                gpu.run(&gpu.add_one, host as u64),
                CUDA_ERROR_ILLEGAL_ADDRESS
            );
        },
    );
}
