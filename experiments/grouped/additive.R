# Rscript additive.R TABLE.csv FORMULA FAMILY fits the rows that have a y. For each other row it prints the linear
# predictor and its variance, and the noise's variance.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(mgcv))
table <- read.csv(arguments[1], stringsAsFactors = TRUE)
fit <- suppressWarnings(bam(as.formula(arguments[2]), arguments[3], table[!is.na(table$y), ], discrete = TRUE))
predicted <- predict(fit, table[is.na(table$y), ], se.fit = TRUE, discrete = FALSE)
write.table(cbind(predicted$fit, predicted$se.fit^2, fit$sig2), row.names = FALSE, col.names = FALSE)
