//! The rules of `cast`. The interop tests hold the float8 kinds against `ml_dtypes` as well.

use shardpoint::half::{bf16, f16};
use shardpoint::num_complex::Complex;
use shardpoint::{DType, Element, ErrorKind};

use crate::support::*;

fn cast(from: DType, bytes: &[u8], to: DType) -> Vec<u8> {
    let mut output = vec![0xaa; bytes.len() / from.size_bytes() * to.size_bytes()];
    shardpoint::cast(from, bytes, to, &mut output).unwrap();
    output
}

fn typed<X: Element, Y: Element + bytemuck::Pod>(values: &[X]) -> Vec<Y> {
    bytemuck::pod_collect_to_vec(&cast(X::DTYPE, bytemuck::cast_slice(values), Y::DTYPE))
}

#[test]
fn integers_wrap_and_floats_clamp() {
    let floats = [f32::NAN, f32::INFINITY, -1e30, 2.9, -2.9];
    assert_eq!(typed::<_, i8>(&floats), [0, 127, -128, 2, -2]);
    assert_eq!(typed::<_, u64>(&floats), [0, u64::MAX, 0, 2, 0]);
    assert_eq!(
        cast(DType::F32, bytemuck::cast_slice(&floats), DType::I4),
        [0, 7, 8, 2, 14]
    );
    assert_eq!(
        cast(
            DType::F32,
            bytemuck::cast_slice(&[0.0, -0.0, 0.1, f32::NAN]),
            DType::Bool
        ),
        [0, 0, 1, 1]
    );
    assert_eq!(typed::<_, u8>(&[257i32, -1]), [1, 255]);
    assert_eq!(typed::<_, i64>(&[u64::MAX - 1]), [-2]);
    assert_eq!(
        cast(DType::I4, &[0x0e, 0xfe, 0x07], DType::I8),
        [0xfe, 0xfe, 7]
    );
    assert_eq!(typed::<_, f32>(&[Complex::new(1.5f64, 2.0)]), [1.5]);
    assert_eq!(typed::<_, Complex<f32>>(&[true]), [Complex::new(1.0, 0.0)]);
    assert_fails(
        shardpoint::cast(DType::F32, &[0; 4], DType::U8, &mut [0; 2]),
        ErrorKind::InvalidInput,
        "length",
    );
}

#[test]
fn narrowing_rounds_ties_to_even_and_reaches_16_bits_through_float32() {
    let just_above_a_tie = 1.0 + 2f64.powi(-8) + 2f64.powi(-40);
    assert_eq!(
        typed::<_, bf16>(&[
            1.0 + 2f64.powi(-8),
            just_above_a_tie,
            1.0 + 3.0 * 2f64.powi(-8)
        ]),
        [0x3f80, 0x3f80, 0x3f82].map(bf16::from_bits)
    );
    assert_eq!(
        typed::<_, f16>(&[65519.0f64, 65520.0, 2f64.powi(-25)]),
        [f16::MAX, f16::INFINITY, f16::ZERO]
    );
    let floats = [448.0f32, 464.0, 465.0, -0.0, 0.001953125];
    assert_eq!(
        cast(DType::F32, bytemuck::cast_slice(&floats), DType::F8E4M3Fn),
        [0x7e, 0x7e, 0x7f, 0x80, 1]
    );
}

#[test]
fn the_fast_paths_agree_with_the_general_one() {
    let singles: Vec<f32> = bytemuck::pod_collect_to_vec(&noise(400_000, 1));
    let singles: Vec<f32> = singles.into_iter().filter(|x| !x.is_nan()).collect();
    let doubles = typed::<_, f64>(&singles);
    assert!(typed::<_, bf16>(&singles) == typed::<_, bf16>(&doubles));
    assert!(typed::<_, f16>(&singles) == typed::<_, f16>(&doubles));
}

#[test]
fn every_small_float_survives_widening_and_narrowing() {
    for &dtype in DType::ALL
        .iter()
        .filter(|dtype| dtype.is_float() && dtype.size_bytes() <= 2)
    {
        for wide in [DType::F32, DType::F64] {
            let patterns = (0..1u32 << (8 * dtype.size_bytes())).map(|bits| bits.to_le_bytes());
            let bytes: Vec<u8> = patterns
                .flat_map(|bits| bits[..dtype.size_bytes()].to_vec())
                .collect();
            let back = cast(wide, &cast(dtype, &bytes, wide), dtype);
            let values =
                |bytes| bytemuck::pod_collect_to_vec::<u8, f64>(&cast(dtype, bytes, DType::F64));
            for (before, after) in values(&bytes).into_iter().zip(values(&back)) {
                assert!(
                    before.to_bits() == after.to_bits() || before.is_nan() && after.is_nan(),
                    "{dtype} {before}"
                );
            }
        }
    }
}
