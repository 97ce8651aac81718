#pragma once

// Each thread that runs a parallel kernel keeps a team of OpenMP threads. Once the teams outnumber the cores,
// GNU's runtime puts a team to sleep after every kernel, which costs a training step a third of its speed. So
// threads that are not computing give theirs up. The next parallel kernel on such a thread starts a new one.
namespace anypu::npu {

// Once, before any stream has a thread.
void find_openmp();

// For a thread that is handing work to a stream. It takes a small share of the time however often it is
// called.
void leave_cores_to_streams();

}  // namespace anypu::npu
