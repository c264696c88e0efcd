// Each replay of a CUDA graph reads the tables of the calls that it captured, so the graph must own them.
#pragma once

#include <memory>

namespace blocksparse::cuda {

// If the stream is being captured, keeps the value until the graph and all its instances are gone.
void keep_for_graph(void* stream, std::shared_ptr<const void> value);
// CUDA reports the end of a graph on a thread that must not call it, so what the graph kept waits for this.
void release_what_graphs_left();

}  // namespace blocksparse::cuda
