//! Run-time choice of instruction set.

use std::sync::LazyLock;

use super::portable::Portable;
use super::tile::Registers;
#[cfg(target_arch = "x86_64")]
use super::{avx2::Avx2, avx512::Avx512};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable(Portable),
}

/// Evaluates `$body` with the type and the value of the instruction set's [`Registers`], and the constant number of
/// `$panels` in its tiles. That sizes arrays, which a constant of the trait could not.
macro_rules! with_registers {
    ($isa:expr, $type:ident, $registers:pat, $panels:ident => $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($registers) => with_registers!($type = super::avx512::Avx512, $panels = 2, $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($registers) => with_registers!($type = super::avx2::Avx2, $panels = 1, $body),
            Isa::Portable($registers) => with_registers!($type = super::portable::Portable, $panels = 1, $body),
        }
    };
    ($name:ident = $type:ty, $panels:ident = $count:literal, $body:expr) => {{
        type $name = $type;
        const $panels: usize = $count;
        $body
    }};
}
pub(super) use with_registers;

impl Isa {
    /// The fastest first.
    pub(super) fn available() -> impl Iterator<Item = Self> {
        let all = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            Some(Self::Portable(Portable)),
        ];
        all.into_iter().flatten()
    }

    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| Isa::available().next().expect("one is portable"));
        *BEST
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            Self::Portable(_) => "portable",
        }
    }

    /// See [`Registers::run`].
    #[inline(always)]
    pub(super) fn vectorized<T>(self, work: impl FnOnce() -> T) -> T {
        with_registers!(self, _V, registers, _P => registers.run(work))
    }
}
