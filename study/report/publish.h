// Writes a study's table, page and plots into its folder, and touches no file that it did not make.
#pragma once

#include "study/sweep/study_folder.h"

namespace deeppipe {

// Throws UserError if a file of the user's has the name of one of those.
void RequireRoomForReport(const StudyFolder& out, const StudyPoints& listed);

// It first loads what other parts of the study have finished.
void Publish(const StudyFolder& out, StudyPoints& listed);

}  // namespace deeppipe
