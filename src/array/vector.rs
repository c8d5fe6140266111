//! The processor's vector instructions, chosen at run time.

/// Runs a loop that is compiled twice: for AVX2, and for whatever the build's target promises. The
/// loop must be inlined into `work` for that.
#[inline]
pub fn widest<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the processor has it.
        return unsafe { with_avx2(work) };
    }
    work()
}
