//! The calls into CUDA that candle does not offer.

use std::ffi::c_void;

use candle_core::cuda::cudarc::cublas::{self, sys as blas};
use candle_core::cuda::cudarc::driver::{DevicePtr, LaunchConfig, PushKernelArg, result, sys};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::op::BackpropOp;
use candle_core::{CudaStorage, DType, Device, Result, Storage, Tensor, bail};

const ROWS: &str = include_str!(concat!(env!("OUT_DIR"), "/rows.ptx"));
const CHOOSE: &str = include_str!(concat!(env!("OUT_DIR"), "/choose.ptx"));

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

pub fn launch(device: &Device, kernel: &str, (blocks, threads): (usize, usize), words: &[u64]) -> Result<()> {
    let (module, ptx) = if kernel.starts_with("choose") { ("icd-choose", CHOOSE) } else { ("icd-rows", ROWS) };
    let function = device.as_cuda_device()?.get_or_load_custom_func(kernel, module, ptx)?;
    let mut call = function.builder();
    for word in words {
        call.arg(word);
    }
    let grid = LaunchConfig { grid_dim: (blocks as u32, 1, 1), block_dim: (threads as u32, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: callers pass what the kernel declares, and the driver reads from each word the size of its parameter.
    unsafe { call.launch(grid) }.w().map(drop)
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

/// `x · weightᵀ` in f32. Logits rounded to bf16 would be too coarse to subtract.
pub fn exact_product(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let ((rows, inputs), outputs) = (x.dims2()?, weight.dim(0)?);
    let operand = match (x.dtype(), weight.dtype()) {
        (DType::BF16, DType::BF16) => blas::cudaDataType::CUDA_R_16BF,
        (DType::F16, DType::F16) => blas::cudaDataType::CUDA_R_16F,
        _ => return x.matmul(&weight.t()?),
    };
    let (one, zero) = (1f32, 0f32);
    // SAFETY: the product fills `out`. The sizes are the tensors' own, which cuBLAS reads as columns.
    unsafe {
        let out = Tensor::empty((rows, outputs), DType::F32, x.device())?;
        cublas::result::gemm_ex(
            *x.device().as_cuda_device()?.cublas_handle().handle(),
            blas::cublasOperation_t::CUBLAS_OP_T,
            blas::cublasOperation_t::CUBLAS_OP_N,
            outputs as i32,
            rows as i32,
            inputs as i32,
            std::ptr::from_ref(&one).cast(),
            address(weight)? as *const c_void,
            operand,
            inputs as i32,
            address(x)? as *const c_void,
            operand,
            inputs as i32,
            std::ptr::from_ref(&zero).cast(),
            address(&out)? as *mut c_void,
            blas::cudaDataType::CUDA_R_32F,
            outputs as i32,
            blas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
        .w()?;
        Ok(out)
    }
}
