//! AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::simd::{Block, Simd, compile_kernels, load_padded};
use super::table::{self, Table};

/// The AVX-512 kernels, if this CPU can run them.
pub fn avx512() -> Option<&'static Table> {
    static TABLE: Table = table::build::<Avx512>();
    let present = avx2().is_some()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("bmi2");
    present.then_some(&TABLE)
}

/// The AVX2 kernels, if this CPU can run them.
pub fn avx2() -> Option<&'static Table> {
    static TABLE: Table = table::build::<Avx2>();
    (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")).then_some(&TABLE)
}

/// Orders non-temporal stores before later stores, such as the one that tells a peer about them.
pub fn fence_streamed_stores() {
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { _mm_sfence() }
}

/// [`Simd::stream`] for every x86-64 CPU.
#[inline(always)]
pub unsafe fn stream_sse2(target: *mut u8, block: Block) {
    // SAFETY: the target is an aligned block.
    unsafe {
        for (index, part) in transmute::<Block, [__m128i; 4]>(block).iter().enumerate() {
            _mm_stream_si128(target.cast::<__m128i>().add(index), *part);
        }
    }
}

struct Avx2;

compile_kernels!(Avx2, "avx2,f16c");

impl Simd for Avx2 {
    #[inline(always)]
    unsafe fn load_part(source: *const u8, len: usize) -> Block {
        // SAFETY: the CPU has AVX2, and the masks select only words within `len`.
        unsafe {
            if !len.is_multiple_of(4) {
                return load_padded(source, len);
            }
            let len = _mm256_set1_epi32(len as i32);
            let low = _mm256_cmpgt_epi32(len, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            let high = _mm256_cmpgt_epi32(len, _mm256_setr_epi32(32, 36, 40, 44, 48, 52, 56, 60));
            transmute::<[__m256i; 2], Block>([
                _mm256_maskload_epi32(source.cast(), low),
                _mm256_maskload_epi32(source.wrapping_add(32).cast(), high),
            ])
        }
    }

    #[inline(always)]
    unsafe fn stream(target: *mut u8, block: Block) {
        // SAFETY: the CPU has AVX2, and the target is an aligned block.
        unsafe {
            let [low, high] = transmute::<Block, [__m256i; 2]>(block);
            _mm256_stream_si256(target.cast(), low);
            _mm256_stream_si256(target.add(32).cast(), high);
        }
    }

    #[inline(always)]
    unsafe fn widen_f16(block: Block) -> [f32; 32] {
        // SAFETY: the CPU has F16C.
        unsafe {
            let [a, b, c, d] = transmute::<Block, [__m128i; 4]>(block);
            transmute::<[__m256; 4], [f32; 32]>([
                _mm256_cvtph_ps(a),
                _mm256_cvtph_ps(b),
                _mm256_cvtph_ps(c),
                _mm256_cvtph_ps(d),
            ])
        }
    }

    #[inline(always)]
    unsafe fn narrow_f16(lanes: [f32; 32]) -> Block {
        // SAFETY: the CPU has AVX2 and F16C.
        unsafe {
            let lanes = transmute::<[f32; 32], [[__m256; 2]; 2]>(lanes);
            let nan = _mm256_set1_epi16(0x7fff);
            let mut block = [nan; 2];
            for (part, [low, high]) in block.iter_mut().zip(lanes) {
                let halves = _mm256_setr_m128i(
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low),
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high),
                );
                let magnitudes = _mm256_and_si256(halves, nan);
                let is_nan = _mm256_cmpgt_epi16(magnitudes, _mm256_set1_epi16(0x7c00));
                *part = _mm256_blendv_epi8(halves, nan, is_nan);
            }
            transmute::<[__m256i; 2], Block>(block)
        }
    }
}

struct Avx512;

compile_kernels!(Avx512, "avx512f,avx512bw,avx512vl,bmi2");

// A partial move takes the narrowest register that holds it, so that it seldom spans a cache line that it does
// not need: masked-off bytes cannot fault, but they can still cost time.
impl Simd for Avx512 {
    #[inline(always)]
    unsafe fn load_part(source: *const u8, len: usize) -> Block {
        // SAFETY: the CPU has AVX-512, and the mask selects `len` bytes.
        unsafe {
            let mask = _bzhi_u64(!0, len as u32);
            transmute::<__m512i, Block>(match len {
                ..=16 => _mm512_zextsi128_si512(_mm_maskz_loadu_epi8(mask as u16, source.cast())),
                17..=32 => {
                    _mm512_zextsi256_si512(_mm256_maskz_loadu_epi8(mask as u32, source.cast()))
                }
                _ => _mm512_maskz_loadu_epi8(mask, source.cast()),
            })
        }
    }

    #[inline(always)]
    unsafe fn store_part(target: *mut u8, len: usize, block: Block) {
        // SAFETY: the CPU has AVX-512, and the mask selects `len` bytes.
        unsafe {
            let mask = _bzhi_u64(!0, len as u32);
            let (target, block) = (target.cast(), transmute::<Block, __m512i>(block));
            match len {
                ..=16 => _mm_mask_storeu_epi8(target, mask as u16, _mm512_castsi512_si128(block)),
                17..=32 => {
                    _mm256_mask_storeu_epi8(target, mask as u32, _mm512_castsi512_si256(block));
                }
                _ => _mm512_mask_storeu_epi8(target, mask, block),
            }
        }
    }

    #[inline(always)]
    unsafe fn stream(target: *mut u8, block: Block) {
        // SAFETY: the CPU has AVX-512, and the target is an aligned block.
        unsafe { _mm512_stream_si512(target.cast(), transmute::<Block, __m512i>(block)) }
    }

    #[inline(always)]
    unsafe fn widen_f16(block: Block) -> [f32; 32] {
        // SAFETY: the CPU has AVX-512.
        unsafe {
            let [low, high] = transmute::<Block, [__m256i; 2]>(block);
            transmute::<[__m512; 2], [f32; 32]>([_mm512_cvtph_ps(low), _mm512_cvtph_ps(high)])
        }
    }

    #[inline(always)]
    unsafe fn narrow_f16(lanes: [f32; 32]) -> Block {
        // SAFETY: the CPU has AVX-512.
        unsafe {
            let [low, high] = transmute::<[f32; 32], [__m512; 2]>(lanes);
            let halves = _mm512_inserti64x4::<1>(
                _mm512_castsi256_si512(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(low)),
                _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(high),
            );
            canonical_halves(halves, 0x7c00)
        }
    }
}

/// Makes the NaNs among 16-bit floats canonical.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn canonical_halves(halves: __m512i, infinity: i16) -> Block {
    let nan = _mm512_set1_epi16(0x7fff);
    let is_nan =
        _mm512_cmpgt_epi16_mask(_mm512_and_si512(halves, nan), _mm512_set1_epi16(infinity));
    // SAFETY: both are 64 bytes of plain integers.
    unsafe { transmute::<__m512i, Block>(_mm512_mask_mov_epi16(halves, is_nan, nan)) }
}
