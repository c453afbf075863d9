// All of gpucomm. Each header can be included by itself too.
#pragma once

#include <gpucomm/collectives.h>
#include <gpucomm/data_parallel.h>
#include <gpucomm/primitives.h>
