mod simd;
mod x87;
