#pragma once

#include "runtime/settings/settings.h"

// How a dry run tells of itself. Under `anypu run` each process leaves its figures in the folder that
// _ANYPU_FITS names, and the command prints one table. Otherwise the process prints its own.
namespace anypu::runtime {

// Starts a thread that keeps the figures current, and prints a line now and then.
void follow_dry_run(const Settings& settings);
// For a moment after which the process may be killed.
void publish_dry_run(const Settings& settings);
void end_dry_run(const Settings& settings);

}  // namespace anypu::runtime
