#include "ranks.h"

INSTANTIATE_TEST_SUITE_P(Cpu, OnRanks, testing::Values(std::vector<at::Device>(4, at::kCPU)));
INSTANTIATE_TEST_SUITE_P(
    Gpus, OnRanks,
    testing::Values(std::vector(4, gpu(0)), std::vector{gpu(3), gpu(1), gpu(4), gpu(2)},
                    std::vector{gpu(0), at::Device(at::kCPU), gpu(1), gpu(0)}));

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  cudasim::install_if_present();
  return RUN_ALL_TESTS();
}
