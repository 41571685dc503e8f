//! The calls into CUDA that candle does not offer.

use std::ffi::c_void;
use std::sync::LazyLock;

use candle_core::cuda::cudarc::cublas::{self, sys as blas};
use candle_core::cuda::cudarc::driver::{DevicePtr, result, sys};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{CudaStorage, DType, Device, Result, Storage, Tensor, bail};

macro_rules! module {
    ($name:literal) => {
        ($name, include_str!(concat!(env!("OUT_DIR"), "/", $name, ".ptx")))
    };
}

/// A kernel is in the module that its name starts with, or else in the first.
static MODULES: [(&str, &str); 4] = [module!("rows"), module!("choose"), module!("prefill"), module!("product")];

/// The compute capability that the kernels were compiled for, such as 90.
pub fn built_for() -> u32 {
    static TARGET: LazyLock<Option<u32>> = LazyLock::new(|| {
        let target = MODULES[0].1.split_once(".target sm_")?.1;
        target.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
    });
    TARGET.expect("PTX names its target")
}

/// Opens a GPU on its default stream, or on one that runs beside it.
pub fn open(index: usize, own_stream: bool) -> Result<Device> {
    let device = if own_stream { Device::new_cuda_with_stream(index)? } else { Device::new_cuda(index)? };
    let gpu = device.as_cuda_device()?;
    let mut unlimited = u64::MAX;
    // SAFETY: a tensor stays on its stream unless `copy` moves it, which orders the two. The attribute is a `u64`.
    unsafe {
        gpu.disable_event_tracking();
        // By default the pool hands its memory back at each synchronisation, and every step would map it again.
        let pool = result::device::get_default_mem_pool(gpu.cuda_stream().context().cu_device()).w()?;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        result::mem_pool::set_attribute(pool, threshold, std::ptr::from_mut(&mut unlimited).cast()).w()?;
    }
    Ok(device)
}

pub fn describe(device: &Device) -> Result<String> {
    let stream = device.as_cuda_device()?.cuda_stream();
    Ok(format!("cuda:{} ({})", stream.context().ordinal(), stream.context().name().w()?))
}

/// What neither another process nor our own pool holds.
pub fn free_bytes(device: &Device) -> Result<usize> {
    device.synchronize()?;
    Ok(device.as_cuda_device()?.cuda_stream().context().mem_get_info().w()?.0)
}

pub fn address(tensor: &Tensor) -> Result<u64> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), true) = (&*storage, layout.is_contiguous()) else {
        bail!("a kernel's input must be contiguous, and on a GPU")
    };
    let stream = storage.device.cuda_stream();
    let start = match &storage.slice {
        CudaStorageSlice::U32(slice) => slice.device_ptr(&stream).0,
        CudaStorageSlice::F32(slice) => slice.device_ptr(&stream).0,
        CudaStorageSlice::F16(slice) => slice.device_ptr(&stream).0,
        CudaStorageSlice::BF16(slice) => slice.device_ptr(&stream).0,
        _ => bail!("no kernel reads {:?}", tensor.dtype()),
    };
    Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
}

pub fn launch(device: &Device, kernel: &str, (blocks, threads): ([usize; 2], usize), words: &[u64]) -> Result<()> {
    const HOPPER: u32 = 90;
    let (module, ptx) = MODULES.iter().find(|(module, _)| kernel.starts_with(module)).unwrap_or(&MODULES[0]);
    let (gpu, mut parameters) = (device.as_cuda_device()?, Vec::from_iter(words.iter().map(std::ptr::from_ref)));
    gpu.cuda_stream().context().bind_to_thread().w()?;
    let function = gpu.get_or_load_custom_func(kernel, module, ptx)?;
    let mut start_early = sys::CUlaunchAttribute {
        id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: [0; 4],
        value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
    };
    let config = sys::CUlaunchConfig {
        gridDimX: blocks[0] as u32,
        gridDimY: blocks[1] as u32,
        gridDimZ: 1,
        blockDimX: threads as u32,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: gpu.cuda_stream().cu_stream(),
        attrs: &mut start_early,
        numAttrs: (built_for() >= HOPPER).into(),
    };
    // SAFETY: callers pass what the kernel declares, and the driver reads from each word the size of its parameter.
    // Every kernel calls `await_inputs`.
    unsafe {
        sys::cuLaunchKernelEx(&config, function.cu_function(), parameters.as_mut_ptr().cast(), std::ptr::null_mut())
    }
    .result()
    .w()
}

/// The caller must keep `tensor` until `device` has synchronised.
pub fn copy(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets()) else {
        bail!("only a contiguous tensor moves between GPUs")
    };
    let gpu = device.as_cuda_device()?;
    gpu.cuda_stream().join(&storage.device.cuda_stream()).w()?;
    // SAFETY: the copy fills it.
    let mut copied = unsafe { gpu.alloc::<f32>(end - start)? };
    gpu.memcpy_dtod(&storage.as_cuda_slice::<f32>()?.slice(start..end), &mut copied)?;
    let copied = Storage::Cuda(CudaStorage::wrap_cuda_slice(copied, gpu.clone()));
    Ok(Tensor::from_storage(copied, tensor.shape(), BackpropOp::none(), false))
}

/// Writes or adds `x · weightᵀ` to `out`. Unlike candle's product, it can give f32 from 16-bit operands.
pub fn multiply(out: &Tensor, x: &Tensor, weight: &Tensor, adds: bool) -> Result<()> {
    let ((rows, inputs), outputs) = (x.dims2()?, weight.dim(0)?);
    let type_of = |tensor: &Tensor| match tensor.dtype() {
        DType::BF16 => blas::cudaDataType::CUDA_R_16BF,
        DType::F16 => blas::cudaDataType::CUDA_R_16F,
        _ => blas::cudaDataType::CUDA_R_32F,
    };
    let (gpu, one, kept) = (x.device().as_cuda_device()?, 1f32, f32::from(adds));
    gpu.cuda_stream().context().bind_to_thread().w()?;
    // SAFETY: the sizes are the tensors' own, which cuBLAS reads as columns.
    unsafe {
        cublas::result::gemm_ex(
            *gpu.cublas_handle().handle(),
            blas::cublasOperation_t::CUBLAS_OP_T,
            blas::cublasOperation_t::CUBLAS_OP_N,
            outputs as i32,
            rows as i32,
            inputs as i32,
            std::ptr::from_ref(&one).cast(),
            address(weight)? as *const c_void,
            type_of(weight),
            inputs as i32,
            address(x)? as *const c_void,
            type_of(x),
            inputs as i32,
            std::ptr::from_ref(&kept).cast(),
            address(out)? as *mut c_void,
            type_of(out),
            outputs as i32,
            blas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
    .w()
}
