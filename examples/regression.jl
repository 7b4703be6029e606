# Fits a linear model to shuffled batches. From the checkout, after `make`:
#   julia --project=julia examples/regression.jl

using Loaderd: Loader

features = randn(Float32, 3, 10_000)  # The last dimension counts the samples.
targets = Float32[2 -3 0.5] * features
loader = Loader((features, targets); batchsize=100, shuffle=true)

weights = zeros(Float32, 1, 3)
for epoch in 1:3
    loss = 0.0
    for (x, y) in loader
        residual = weights * x - y
        weights .-= 0.05f0 * residual * x' / size(x, 2)
        loss += sum(abs2, residual) / size(x, 2)
    end
    println("epoch $epoch: loss $(loss / length(loader))")
end
close(loader)
println("weights: $weights")
