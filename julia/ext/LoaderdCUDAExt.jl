"Copies a shard into `CuArray`s, in the task's own stream on the shard's GPU."
module LoaderdCUDAExt

using CUDA: CUDA, CuArray, CuDevice, CuPtr
using Loaderd: Loaderd

function Loaderd.copy_from_gpu(blocks, ordinal::Int, ready_event::Ptr{Cvoid}, used_stream::Ref)
    # CUDA.jl makes the task's context current at each call, so the task may change threads in between.
    return CUDA.device!(CuDevice(ordinal)) do
        stream = CUDA.stream()
        used_stream[] = Ptr{Cvoid}(stream.handle)
        CUDA.cuStreamWaitEvent(stream, ready_event, 0)
        map(blocks) do block
            array = CuArray{block.type}(undef, block.dims)
            source = CuPtr{block.type}(UInt(block.address))
            isempty(array) || GC.@preserve array unsafe_copyto!(pointer(array), source, length(array); stream, async=true)
            array
        end
    end
end

end
