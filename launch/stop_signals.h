// Turns the signals that ask a job to end into a request that it save and stop.
#pragma once

namespace deeppipe {

void CatchStopSignals();
// From now on, this process says on standard error when it has been asked to stop.
void AnnounceStops();
bool StopSignalled();

}  // namespace deeppipe
