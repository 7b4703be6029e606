"Shuffled, sharded batches from the loaderd daemon, on the host or on GPUs. Start with [`Loader`](@ref)."
module Loaderd

using Libdl: dlopen

include("library.jl")
include("spec.jl")
include("arrays.jl")
include("batch.jl")
include("loader.jl")

end
