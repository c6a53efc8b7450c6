//! Memory shared between real processes.

use std::env;
use std::io::{Read, Write, stdin};
use std::mem::transmute;
use std::process::{Child, Command, Stdio};

use crate::gpu::*;

const LAZY_PEER_ACCESS: u32 = 1;

fn export(address: u64) -> Result<sys::CUipcMemHandle, CUresult> {
    out(|handle| unsafe { sys::cuIpcGetMemHandle(handle, address) })
}

fn open(handle: sys::CUipcMemHandle) -> Result<u64, CUresult> {
    out(|address| unsafe { sys::cuIpcOpenMemHandle_v2(address, handle, LAZY_PEER_ACCESS) })
}

/// Runs this test's body again, in a process that [`imported`] gives the handle.
fn spawn_importer(handle: sys::CUipcMemHandle) -> Child {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(env::args().skip(1))
        .env("IMPORTER", "1")
        .stdin(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(&handle.reserved.map(|byte| byte as u8))
        .unwrap();
    child
}

fn imported() -> Option<sys::CUipcMemHandle> {
    env::var_os("IMPORTER")?;
    let mut bytes = [0; 64];
    stdin().read_exact(&mut bytes).unwrap();
    Some(unsafe { transmute::<[u8; 64], sys::CUipcMemHandle>(bytes) })
}

#[test]
fn kernels_in_two_processes_talk_through_one_allocation() {
    Emulator::new().link(Link::Nvlink).run(|| unsafe {
        if let Some(handle) = imported() {
            let gpu = Gpu::new(1);
            let words = open(handle).unwrap();
            assert_eq!(open(handle), Ok(words));
            let rival = CudaContext::new_non_primary(1, 0).unwrap();
            assert_eq!(open(handle), Err(CUDA_ERROR_INVALID_CONTEXT));
            drop(rival);
            gpu.context.bind_to_thread().unwrap();
            assert_eq!(sys::cuIpcCloseMemHandle(words), CUDA_SUCCESS);
            assert_eq!(gpu.run(&gpu.set_byte, words), CUDA_SUCCESS);
            assert_eq!(gpu.run(&gpu.wait, words + 4), CUDA_SUCCESS);
            assert_eq!(code(result::free_sync(words)), CUDA_ERROR_INVALID_VALUE);
            assert_eq!(
                [(); 2].map(|()| sys::cuIpcCloseMemHandle(words)),
                [CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE]
            );
            return assert_eq!(gpu.run(&gpu.set_byte, words), CUDA_ERROR_ILLEGAL_ADDRESS);
        }
        let gpu = Gpu::new(0);
        let words = gpu.zeros(8);
        let mut importer = spawn_importer(export(words).unwrap());
        launch(&gpu.stream, &gpu.wait, words).unwrap();
        assert_eq!(gpu.run(&gpu.add_one, words + 4), CUDA_SUCCESS);
        assert!(importer.wait().unwrap().success());
        assert_eq!(gpu.peek(words), 7);
        result::free_sync(words).unwrap();
    });
}

#[test]
fn only_whole_plain_allocations_are_exported_and_only_to_others() {
    Emulator::new().run(|| {
        let gpu = Gpu::new(0);
        let (plain, pooled) = (
            gpu.zeros(8),
            gpu.stream.alloc_zeros::<u8>(8).unwrap().leak(),
        );
        assert_eq!(export(pooled).err(), Some(CUDA_ERROR_INVALID_VALUE));
        assert_eq!(export(plain + 4).err(), Some(CUDA_ERROR_INVALID_VALUE));
        assert_eq!(
            open(export(plain).unwrap()),
            Err(CUDA_ERROR_INVALID_CONTEXT)
        );
        assert_eq!(
            open(sys::CUipcMemHandle { reserved: [0; 64] }),
            Err(CUDA_ERROR_INVALID_HANDLE)
        );
    });
}

#[test]
fn without_a_link_only_the_same_device_imports_and_only_live_memory() {
    for freed in [false, true] {
        Emulator::new().link(Link::None).run(|| {
            let _contexts = [0, 1].map(|ordinal| CudaContext::new(ordinal).unwrap());
            if let Some(handle) = imported() {
                assert_eq!(open(handle), Err(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED));
                let _same = CudaContext::new(0).unwrap();
                return assert_eq!(
                    open(handle).err(),
                    freed.then_some(CUDA_ERROR_INVALID_HANDLE)
                );
            }
            let word = Gpu::new(0).zeros(4);
            let handle = export(word).unwrap();
            if freed {
                unsafe { result::free_sync(word) }.unwrap();
            }
            assert!(spawn_importer(handle).wait().unwrap().success());
        });
    }
}

#[test]
fn a_free_under_a_living_importer_is_reported() {
    for killed in [false, true] {
        let output = Emulator::new().output(|| {
            let gpu = Gpu::new(0);
            if let Some(handle) = imported() {
                let word = open(handle).unwrap();
                assert_eq!(gpu.run(&gpu.set_byte, word), CUDA_SUCCESS);
                stdin().read_to_end(&mut Vec::new()).unwrap();
                return assert_eq!(gpu.run(&gpu.set_byte, word), CUDA_ERROR_ILLEGAL_ADDRESS);
            }
            let word = gpu.zeros(4);
            let mut importer = spawn_importer(export(word).unwrap());
            assert_eq!(gpu.run(&gpu.wait, word), CUDA_SUCCESS);
            if killed {
                importer.kill().unwrap();
                importer.wait().unwrap();
            }
            let expected = if killed {
                CUDA_SUCCESS
            } else {
                CUDA_ERROR_ILLEGAL_STATE
            };
            assert_eq!(code(unsafe { result::free_sync(word) }), expected);
            assert_eq!(importer.wait().unwrap().success(), !killed);
        });
        assert!(output.status.success());
        assert_eq!(output.stderr.contains("still has it open"), !killed);
    }
}
