//! CRC-32C of blocks, put together from parts that arrive in any order.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use crc_fast::{CrcAlgorithm, Digest};

use crate::error::{Error, Result};

pub const CRC_BYTES: usize = 4;

/// The CRC-32C polynomial, with x^0 in the top bit.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// Entry `k` is x^(8 * 2^k): what a checksum is multiplied by when 2^k bytes follow.
const SHIFTS: [u32; 64] = {
    let mut shifts = [1 << (31 - 8); 64];
    let mut k = 1;
    while k < 64 {
        shifts[k] = multiply(shifts[k - 1], shifts[k - 1]);
        k += 1;
    }
    shifts
};

const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b * (a >> 31);
        a <<= 1;
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
    }
    product
}

pub fn crc(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// A longer checksum, for telling texts apart. It is never stored in a checkpoint.
pub fn fingerprint(bytes: &[u8]) -> u64 {
    crc_fast::checksum(CrcAlgorithm::Crc64Nvme, bytes)
}

pub fn digest() -> Digest {
    Digest::new(CrcAlgorithm::Crc32Iscsi)
}

/// What a part with this checksum contributes, by exclusive or, to a whole in which
/// `following_bytes` come after it. `crc_fast::checksum_combine` takes 20 times as long.
fn shift(crc: u32, following_bytes: usize) -> u32 {
    let (mut crc, mut bits) = (crc, following_bytes);
    while bits != 0 && crc != 0 {
        crc = multiply(crc, SHIFTS[bits.trailing_zeros() as usize]);
        bits &= bits - 1;
    }
    crc
}

/// Appends the checksum of `bytes`, as Zarr's `crc32c` codec does.
pub fn append_crc(bytes: &mut Vec<u8>) {
    bytes.extend(crc(bytes).to_le_bytes());
}

/// What precedes a trailing checksum, if that is right.
pub fn strip_crc(bytes: &[u8]) -> Option<&[u8]> {
    let (body, stored) = bytes.split_last_chunk()?;
    (crc(body) == u32::from_le_bytes(*stored)).then_some(body)
}

/// How the decoded bytes of one chunk are cut into blocks.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub chunk_bytes: usize,
    pub block_bytes: usize,
}

impl Blocks {
    pub fn count(self) -> usize {
        self.chunk_bytes.div_ceil(self.block_bytes)
    }

    pub fn bytes_of(self, blocks: Range<usize>) -> Range<usize> {
        blocks.start * self.block_bytes..self.chunk_bytes.min(blocks.end * self.block_bytes)
    }

    /// The checksum of the whole chunk.
    pub fn combine(self, sums: &[u32]) -> u32 {
        let len = |block: usize| self.bytes_of(block..block + 1).len();
        (sums.iter().enumerate()).fold(0, |whole, (block, sum)| shift(whole, len(block)) ^ sum)
    }

    /// The checksums of all of a chunk.
    pub fn sums_of(self, chunk: &[u8]) -> Vec<u32> {
        chunk.chunks(self.block_bytes).map(crc).collect()
    }

    /// For each block that the `bytes` at `offset` touch: its number, what they contribute to its
    /// checksum, and whether they reach its end.
    fn parts(
        self,
        mut offset: usize,
        mut bytes: &[u8],
    ) -> impl Iterator<Item = (usize, u32, bool)> {
        std::iter::from_fn(move || {
            let block = offset / self.block_bytes;
            let end = self.bytes_of(block..block + 1).end;
            let part = bytes.split_off(..bytes.len().min(end.checked_sub(offset)?))?;
            offset += part.len();
            (!part.is_empty()).then(|| (block, shift(crc(part), end - offset), offset == end))
        })
    }
}

/// Collects the checksums of a chunk that is being written.
pub struct BlockSums {
    pub blocks: Blocks,
    sums: Vec<AtomicU32>,
}

impl BlockSums {
    pub fn new(blocks: Blocks) -> Self {
        let sums = (0..blocks.count()).map(|_| AtomicU32::new(0)).collect();
        Self { blocks, sums }
    }

    pub fn add(&self, offset: usize, bytes: &[u8]) {
        for (block, part, _) in self.blocks.parts(offset, bytes) {
            self.sums[block].fetch_xor(part, Ordering::Relaxed);
        }
    }

    pub fn to_vec(&self) -> Vec<u32> {
        let load = |sum: &AtomicU32| sum.load(Ordering::Relaxed);
        self.sums.iter().map(load).collect()
    }
}

/// Checks bytes that are read in order, from the start of a block.
pub struct BlockCheck<'a> {
    blocks: Blocks,
    expected: &'a [u32],
    sum: u32,
}

impl<'a> BlockCheck<'a> {
    pub fn new(blocks: Blocks, expected: &'a [u32]) -> Self {
        Self {
            blocks,
            expected,
            sum: 0,
        }
    }

    pub fn add(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        for (block, part, is_last) in self.blocks.parts(offset, bytes) {
            self.sum ^= part;
            if is_last && std::mem::take(&mut self.sum) != self.expected[block] {
                return Err(Error::damaged(format!(
                    "checksum mismatch in block {block} (bytes {:?}): the chunk was changed, or \
                     comes from another save",
                    self.blocks.bytes_of(block..block + 1)
                )));
            }
        }
        Ok(())
    }
}
