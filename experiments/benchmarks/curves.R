# Rscript curves.R TABLE.csv STARTS.csv CASE prints the seconds and the ln evidence of nlme's fit from each start.
arguments <- commandArgs(trailingOnly = TRUE)
library(nlme)
table <- read.csv(arguments[1])
starts <- read.csv(arguments[2])
fit <- function(start) {
  if (arguments[3] == "Theoph") {
    nlme(conc ~ SSfol(Dose, Time, lKe, lKa, lCl), table, fixed = lKe + lKa + lCl ~ 1,
         random = pdDiag(lKa + lCl ~ 1), groups = ~Subject, start = start)
  } else {
    nlme(weight ~ SSlogis(Time, Asym, xmid, scal), table, fixed = Asym + xmid + scal ~ 1, groups = ~Plot, start = start)
  }
}
for (row in seq_len(nrow(starts))) {
  seconds <- system.time(
    evidence <- tryCatch(suppressWarnings(as.numeric(logLik(fit(unlist(starts[row, ]))))), error = function(e) NaN)
  )[["elapsed"]]
  cat(seconds, format(evidence, digits = 12), "\n")
}
