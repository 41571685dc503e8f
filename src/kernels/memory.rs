//! Where weights and the KV cache live.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::Pod;
use memmap2::{Mmap, MmapMut, MmapRaw};

const HUGE_PAGE: usize = 2 << 20;
const ARENA_BYTES: usize = 64 << 20;
pub(super) const CACHE_LINE: usize = 64;

/// Maps a checkpoint file for reading.
pub fn map_file(file: &File) -> io::Result<Mmap> {
    // SAFETY: the map lives only while a model loads, and we never write to the file.
    unsafe { Mmap::map(file) }
}

/// Zeroed bytes on huge pages. Streaming weights through 4 KiB pages stalls the prefetcher at each boundary, and
/// most matrices are smaller than one huge page, so they are cut from shared arenas.
pub(super) struct WeightBuffer {
    arena: Arc<MmapRaw>,
    start: usize,
    len: usize,
}

impl WeightBuffer {
    pub fn zeroed(len: usize) -> io::Result<Self> {
        static OPEN: Mutex<Option<(Arc<MmapRaw>, usize)>> = Mutex::new(None);
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        let (arena, start) = match open.take() {
            Some((arena, used)) if used + len <= arena.len() => (arena, used),
            _ => {
                let map = MmapMut::map_anon(len.max(ARENA_BYTES) + HUGE_PAGE)?;
                // Only advice: without it we run on small pages.
                #[cfg(target_os = "linux")]
                map.advise(memmap2::Advice::HugePage).ok();
                let start = map.as_ptr().align_offset(HUGE_PAGE);
                (Arc::new(MmapRaw::from(map)), start)
            }
        };
        *open = Some((arena.clone(), (start + len).next_multiple_of(CACHE_LINE)));
        Ok(Self { arena, start, len })
    }

    pub fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the arena gave this range to this buffer alone.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.arena.as_ptr().add(self.start), self.len) })
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as above, and `self` is borrowed exclusively.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.arena.as_mut_ptr().add(self.start), self.len) };
        bytemuck::cast_slice_mut(bytes)
    }
}

/// Asks for the line that is `distance` bytes past `from`, which need not be ours.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn prefetch_line<T>(from: &T, distance: usize) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(from).cast::<i8>().wrapping_add(distance));
    }
}

/// Asks for `values` ahead of their use, where the processor could not foresee it.
#[inline(always)]
pub(super) fn prefetch<T: Pod>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for line in bytemuck::cast_slice::<_, u8>(values).chunks(CACHE_LINE) {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = values;
}
