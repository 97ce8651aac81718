#pragma once

// The portable API. Failures throw c10::Error. In a Python process, any function may briefly take the
// interpreter's lock to ask a device's module.

#include "anypu/device.h"
#include "anypu/dist.h"
#include "anypu/memory.h"
#include "anypu/precision.h"
#include "anypu/random.h"
#include "anypu/stream.h"
