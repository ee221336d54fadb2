bevatron_layer(pipeline USES models optim)
